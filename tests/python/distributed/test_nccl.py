"""What we take NCCL to make of its variables, its memory, and the end of a process group."""

import os
from unittest import mock

import pytest
import torch.distributed as dist

from tilewave.distributed import _endings, _nccl
from tilewave.distributed._nccl import Settings


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    return tmp_path / "nccl.conf"


@pytest.mark.parametrize(
    ("name", "value", "caps"),
    [
        ("NCCL_MIN_NCHANNELS", "32", []),
        ("NCCL_MIN_NRINGS", "0x8", [8, 16]),
        ("NCCL_MAX_CTAS", "4", [4, 8, 16]),
        ("NCCL_MIN_CTAS", "32", [2, 4, 8, 16]),  # NCCL lowers it to the cap.
        ("NCCL_MAX_NCHANNELS", "32", [2, 4, 8, 16]),
        ("NCCL_MIN_NCHANNELS", "many", [2, 4, 8, 16]),
    ],
)
def test_the_caps_that_hold(name, value, caps, monkeypatch):
    monkeypatch.setenv(name, value)
    assert Settings.of_this_rank().caps == caps


def test_nccls_file_is_read_and_the_environment_comes_first(file, monkeypatch):
    file.write_text("# NCCL_MAX_CTAS=64\nNCCL_MIN_NCHANNELS=32\nNCCL_MIN_NCHANNELS=2\nnonsense\n")
    assert _nccl.voiding_variables() == {"NCCL_MIN_NCHANNELS": 32}
    monkeypatch.setenv("NCCL_MIN_NCHANNELS", "1")
    assert _nccl.voiding_variables() == {}


@pytest.mark.parametrize(
    ("ranks", "collectives", "variables", "mib_for_each_channel"),
    [
        (8, ["all_gather"], {}, 12 + 16),
        (8, ["all_gather", "reduce_scatter"], {}, 12 + 16),
        (8, ["all_reduce"], {}, 3 * 12 + 16),
        (8, ["all_to_all"], {}, 12 + 7 * 12),
        (2, ["all_reduce"], {"NCCL_NVLS_ENABLE": "0"}, 12),
        (8, ["all_gather"], {"NCCL_BUFFSIZE": "8388608"}, 16 + 16),
        (8, ["all_gather"], {"NCCL_RUNTIME_CONNECT": "0"}, 3 * 12 + 16),
        (1, ["all_to_all"], {}, 0),
    ],
)
def test_the_projection(ranks, collectives, variables, mib_for_each_channel):
    with mock.patch.dict(os.environ, variables):
        projected = Settings.of_this_rank().projected_bytes(ranks, {(8, c) for c in collectives})
    assert projected == (32 + 8 * mib_for_each_channel) << 20


def test_communicators_end_with_their_own_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    of_world, of_other, other = mock.Mock(), mock.Mock(), dist.new_group()
    try:
        _endings.end_with(dist.group.WORLD, of_world)
        _endings.end_with(other, of_other)
        other.abort()
        assert (of_world.mock_calls, of_other.mock_calls) == ([], [mock.call.abort()])
        assert _endings._dependants_of(*_endings.backends_of(other)[:1]) == [of_other]
    finally:
        dist.destroy_process_group()
    assert of_world.mock_calls == [mock.call.close()]


def test_pytorchs_abort_runs_even_if_ours_raises(monkeypatch):
    theirs, ours = mock.Mock(), mock.Mock(**{"abort.side_effect": RuntimeError("ours")})
    owner = type("Owner", (), {"abort": theirs, "shutdown": None})
    monkeypatch.setattr(_endings, "_dependants_of", lambda _: [ours])
    _endings._wrap(owner)
    with pytest.raises(RuntimeError, match="ours"):
        owner().abort()
    theirs.assert_called_once()
