"""What the benchmarks' files have in common."""

from pathlib import Path

from tilewave.bench import output


def test_every_report_gets_its_header_from_one_place():
    header = output.report_header("gemm", {"gpu": None})
    assert header == {"format_version": 1, "benchmark": "gemm", "environment": {"gpu": None}}
    sources = Path(output.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if '"format_version":' in path.read_text()] == [
        "output.py"
    ]
