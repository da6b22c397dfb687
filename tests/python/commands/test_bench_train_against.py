"""`tilewave bench train --against`: regressions, and the file that holds the baseline."""

import json
import os

import pytest

from scripted_gpu import pretend_hopper, raising
from tilewave import _device
from tilewave.bench.train import command, names
from tilewave.cli import main
from train_outcomes import outcome

NO_MEMORY = {"status": "no memory", "reason": ""}


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command in a scratch folder, with tilewave's step and memory as given."""
    monkeypatch.chdir(tmp_path)
    pretend_hopper(monkeypatch)

    def run(flags, ms=100, peer=None, ours=None, **changes):
        outcomes = {"PyTorch": peer or outcome([120]), "tilewave": ours or outcome([ms], **changes)}
        monkeypatch.setattr(command, "measure_job", lambda *_: outcomes)
        return main(["bench", "train", *flags.split()])

    assert run("--tiny --job llama vision --json earlier.json") == 0
    return run


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"ms": 102}, 0),
        ({"ms": 50, "peak_bytes": 1005}, 0),
        ({"ms": 200, "peer": outcome([240])}, 0),
        ({"ms": 104}, 1),
        ({"peak_bytes": 1020}, 1),
        ({"served": 0}, 1),
    ],
)
def test_against(change, status, bench, capsys):
    assert bench("--tiny --job llama gpt2-1k --against earlier.json", **change) == status
    out, err = capsys.readouterr()
    assert ("regressed" in out) == bool(status)
    assert "no ratios for gpt2-1k" in out
    if "served" in change:
        assert err == "tilewave: no figure for tilewave's kernels on llama, gpt2-1k\n"
    else:
        assert err == ("tilewave: llama regressed against 'earlier.json'\n" if status else "")


def test_the_fused_step_has_a_baseline_of_its_own(bench, monkeypatch, capsys):
    def run(flags, ms, layers=(9, 0)):
        outcomes = {"PyTorch": outcome([120]), "fused": outcome([ms], layers=layers)}
        monkeypatch.setattr(command, "measure_job", lambda *_: outcomes)
        return main(["bench", "train", "--tiny", "--job", "llama", *flags.split()])

    assert run("--json fused.json", 60) == 0
    assert [run("--against fused.json", ms) for ms in (61, 63)] == [0, 1]
    assert run("--against fused.json", 60, layers=(0, 9)) == 1
    capsys.readouterr()
    assert run("--against earlier.json", 60) == 1
    assert "nothing was compared in llama" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", {*names.DEFAULTS, "FA2"}), ("--contender tilewave", {"tilewave"})],
)
def test_an_earlier_report_s_peers_join_the_defaults(flags, expected, bench, monkeypatch):
    asked = []

    def measure(_job, _device, chosen, _begin):
        asked.append(set(chosen))
        return {name: outcome([100]) for name in ("PyTorch", "FA2", "tilewave")}

    monkeypatch.setattr(command, "measure_job", measure)
    for more in ("--json peers.json", f"--against peers.json {flags}"):
        assert main(f"bench train --tiny --job llama {more}".split()) == 0
    assert asked == [set(names.DEFAULTS), expected]


def scattered(ms, by):
    return outcome([ms - by, ms + by] * 8)


@pytest.mark.parametrize(
    ("job", "before", "now", "status"),
    [
        ("llama", scattered(100, 0), scattered(100.9, 0), 0),
        ("llama", scattered(100, 0), scattered(101.2, 0), 1),
        ("llama", scattered(100, 2), scattered(102, 2), 0),
        ("llama", scattered(100, 2), scattered(102.5, 2), 1),
        ("llama", scattered(100, 20), scattered(104, 20), 1),
        ("lora", outcome([100] * 16, [80] * 16), outcome([102] * 16, [82] * 16), 0),
        ("lora", outcome([100] * 16, [80] * 16), outcome([100] * 16, [84] * 16), 1),
    ],
)
def test_a_quiet_job_has_less_room_to_fall(job, before, now, status, bench):
    peer = outcome([103] * 16, [100] * 16 if job == "lora" else None)
    assert bench(f"--tiny --job {job} --json before.json", peer=peer, ours=before) == 0
    assert bench(f"--tiny --job {job} --against before.json", peer=peer, ours=now) == status


def test_against_a_report_without_standard_errors(bench, tmp_path):
    path = tmp_path / "earlier.json"
    report = json.loads(path.read_text())
    for row in report["jobs"]:
        del row["speed_up_error"]
    path.write_text(json.dumps(report))
    assert [bench("--tiny --against earlier.json", ms=ms) for ms in (102, 104)] == [0, 1]


def test_against_fails_if_it_compared_nothing_in_a_job(bench, monkeypatch, capsys):
    def measure(job, *_):
        peer = NO_MEMORY if job.name == "vision" else outcome([120])
        return {"PyTorch": peer, "tilewave": outcome([100])}

    monkeypatch.setattr(command, "measure_job", measure)
    assert main(["bench", "train", "--tiny", "--against", "earlier.json"]) == 1
    assert capsys.readouterr().err == (
        "tilewave: nothing was compared in vision: none of the peers in 'earlier.json' has a "
        "figure in this run\n"
    )


def test_against_passes_if_only_some_peers_dropped_out(bench, tmp_path, capsys):
    path = tmp_path / "earlier.json"
    report = json.loads(path.read_text())
    report["jobs"][0]["speed_up"]["FA2"] = 1.5
    path.write_text(json.dumps(report))
    assert bench("--tiny --against earlier.json") == 0
    assert "no peer" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["earlier.json", "soft.json", "hard.json"])
def test_only_a_run_that_passes_replaces_its_baseline(name, bench, tmp_path, capsys):
    path, flags = tmp_path / "earlier.json", f"--tiny --against earlier.json --json {name}"
    (tmp_path / "soft.json").symlink_to(path)
    os.link(path, tmp_path / "hard.json")
    before = path.read_bytes()
    for change in ({"ms": 110}, {"served": 0}, {"peer": NO_MEMORY}):
        assert bench(flags, **change) == 1
        assert capsys.readouterr().err.endswith("; the baseline is unchanged\n")
        assert path.read_bytes() == before
    assert bench(flags, ms=60) == 0
    assert json.loads(path.read_text())["jobs"][0]["speed_up"] == pytest.approx({"PyTorch": 2})


def test_a_run_whose_plot_fails_leaves_its_baseline(bench, tmp_path):
    before = (tmp_path / "earlier.json").read_bytes()
    (tmp_path / "full.svg").symlink_to("/dev/full")
    assert bench("--tiny --against earlier.json --json earlier.json --plot full.svg", ms=60) == 1
    assert (tmp_path / "earlier.json").read_bytes() == before


def test_an_interrupted_run_leaves_its_baseline(bench, tmp_path, monkeypatch):
    before = (tmp_path / "earlier.json").read_bytes()
    monkeypatch.setattr(command.tables, "print_job", raising(KeyboardInterrupt))
    assert bench("--tiny --against earlier.json --json earlier.json") != 0
    assert (tmp_path / "earlier.json").read_bytes() == before


def test_the_plot_cannot_replace_the_baseline(bench, tmp_path, capsys):
    (tmp_path / "a.png").symlink_to("earlier.json")
    capsys.readouterr()
    assert bench("--tiny --against earlier.json --plot a.png") == 1
    message = "tilewave: --against 'earlier.json' and --plot 'a.png' are the same file\n"
    assert capsys.readouterr() == ("", message)


def test_against_needs_ratios_on_both_sides(bench, monkeypatch, capsys):
    bench("--tiny --job llama --json unserved.json", served=0)
    assert bench("--tiny --against unserved.json") == 1
    assert capsys.readouterr().err.endswith("the kernels did not run in any of its jobs\n")

    monkeypatch.setattr(_device, "why_no_kernels", lambda: "No card.")
    assert bench("--tiny --against earlier.json") == 1
    out, err = capsys.readouterr()
    assert (out, err.endswith("which need a Hopper GPU: No card.\n")) == ("", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_against_a_file_saved_on_windows(encoding, bench, tmp_path):
    path = tmp_path / "earlier.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert bench("--tiny --against earlier.json") == 0
    assert bench("--tiny --against earlier.json --json earlier.json", ms=110) == 1


@pytest.mark.parametrize(
    ("flags", "edit", "culprit"),
    [
        ("--tiny", lambda text: text[:200], "is not JSON"),
        ("--tiny", lambda text: "", "is not JSON"),
        ("--tiny", lambda text: "[1]", "is not a report"),
        ("--tiny", lambda text: text.replace('"train"', '"gemm"'), "benchmark 'gemm'"),
        ("--tiny", lambda text: text.replace('version": 1', 'version": 2'), "format_version"),
        ("--tiny", lambda text: text.replace('"jobs"', '"rows"'), "damaged"),
        ("--tiny", lambda text: text.replace('"PyTorch": 1.0', '"PyTorch": NaN'), "damaged"),
        ("--tiny", lambda text: text.replace('"PyTorch": 1.0', '"PyTorch": "1"'), "damaged"),
        ("--tiny", lambda text: text.replace('error": {}', 'error": {"FA2": "1"}'), "damaged"),
        ("--tiny --job gpt2-1k", str, "for llama, vision, and so for none"),
        ("", str, "llama is 'a tiny Llama"),
    ],
)
def test_a_bad_file_gets_one_line_before_the_run(flags, edit, culprit, bench, tmp_path, capsys):
    path = tmp_path / "earlier.json"
    path.write_text(edit(path.read_text()))
    capsys.readouterr()
    assert bench(f"{flags} --against earlier.json") == 1
    out, err = capsys.readouterr()
    (message,) = err.splitlines()
    assert (culprit in message, "'earlier.json'" in message, out) == (True, True, "")
