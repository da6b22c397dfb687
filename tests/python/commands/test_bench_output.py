"""What the benchmarks' files have in common."""

import os
from pathlib import Path

import pytest

from tilewave.bench import output
from tilewave.cli import main


def test_every_report_gets_its_header_from_one_place():
    header = output.report_header("gemm", on_gpu=False)
    assert header.pop("environment")["gpu"] is None
    assert header == {"format_version": 1, "benchmark": "gemm"}
    sources = Path(output.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if '"format_version":' in path.read_text()] == [
        "output.py"
    ]


@pytest.mark.parametrize("line", ["attention --sweep", "overlap", "train --tiny"])
@pytest.mark.parametrize(
    ("report", "plot"),
    [
        ("new.png", "new.png"),
        ("folder/../new.png", "new.png"),
        ("here/new.png", "new.png"),
        ("dangling.json", "new.png"),
        ("soft.json", "old.png"),
        ("hard.json", "old.png"),
    ],
)
def test_one_file_for_two_flags_is_refused(line, report, plot, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("old.png").write_text("kept")
    Path("folder").mkdir()
    Path("here").symlink_to(tmp_path)
    Path("dangling.json").symlink_to("new.png")
    Path("soft.json").symlink_to("old.png")
    os.link("old.png", "hard.json")

    assert main(["bench", *line.split(), "--json", report, "--plot", plot]) == 1
    message = f"tilewave: --json {report!r} and --plot {plot!r} are the same file\n"
    assert capsys.readouterr() == ("", message)
    assert (Path("old.png").read_text(), Path("new.png").exists()) == ("kept", False)
