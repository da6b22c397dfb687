"""Files that each release wrote on a GPU, in released/, still open."""

import json
import shutil
from pathlib import Path

import pytest

from tilewave.bench.train.against import compare, read_earlier
from tilewave.bench.train.jobs import JOBS
from tilewave.cli import main
from tilewave.distributed import _cache, _records

RELEASES = sorted((Path(__file__).parents[1] / "released").iterdir())

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def plans(release, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWAVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_cache, "_warned", set())
    return shutil.copytree(release / "plans", tmp_path / "plans")


def test_training_report_opens_whole(release):
    path = release / "bench-train.json"
    report = json.loads(path.read_text())
    earlier = read_earlier(path, list(JOBS.values()))
    assert earlier.gpu == report["environment"]["gpu"]
    assert list(earlier.rows.values()) == report["jobs"]
    assert {change.status for change in compare(earlier, report)} == {"ok"}


def test_plans_are_stale_and_stay_beside_the_new_ones(plans):
    entries = {path: json.loads(path.read_text()) for path in plans.iterdir()}
    for entry in entries.values():
        subject = entry["subject"]
        versions = entry["versions"] | {"tilewave": _records._installed("tilewave")}
        _cache._warned.clear()
        with pytest.warns(RuntimeWarning, match="stale.*Measuring again"):
            assert _cache.load(subject, versions) is None
        _cache.store(subject, versions, "measured again")
        assert _cache.load(subject, versions) == "measured again"
    assert {path: json.loads(path.read_text()) for path in entries} == entries


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*stale")
def test_planner_measures_again(plans):
    before = len(list(plans.iterdir()))
    assert main(["bench", "overlap", "--shape", "4096x4096x4096"]) == 0
    assert len(list(plans.iterdir())) == 2 * before
