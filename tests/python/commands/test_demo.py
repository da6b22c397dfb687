"""`tilewave demo`: its text, its batches, its accounting and whole runs."""

import random
import re
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tilewave import _device
from tilewave._commands.terminal import CommandError
from tilewave.cli import main
from tilewave.demo import command
from tilewave.demo.recipe import CPU_RECIPE, GPU_RECIPE, make_batches
from tilewave.demo.text import MAX_BYTES, bundled_text, read_text
from tilewave.demo.training import Run, Step, mean_step_seconds

TEXT = "A naïve café serves crème brûlée.\n" * 40


def figures(output, label):
    """The numbers in the table row that starts with `label`."""
    (row,) = re.findall(rf"^ *{label} (.*)$", output, re.MULTILINE)
    return [float(number) for number in re.findall(r"[\d.]+", row)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_encodings_and_line_ends_give_the_same_tokens(encoding, line_end, tmp_path):
    path = tmp_path / "text"
    path.write_bytes(("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(path) == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_unmarked_encodings_give_the_same_tokens(encoding, tmp_path):
    path = tmp_path / "text"
    path.write_bytes(TEXT.encode(encoding))
    assert read_text(path) == TEXT.encode()


def test_a_long_file_may_be_cut_inside_its_first_accents(tmp_path):
    path, start = tmp_path / "text", "word\n" * (MAX_BYTES // 5 - 20)
    path.write_bytes((start + "é" * 100).encode())
    assert read_text(path)[len(start) :].decode() == "é" * 50 + "\ufffd"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"\xef\xbb\xbf" + b" \n" * 1000, "is empty", id="blank"),
        pytest.param(b"hello", "too short", id="short"),
        pytest.param(random.Random(0).randbytes(5000), "is binary", id="binary"),
        pytest.param(bytes(5000), "is binary", id="zeros"),
    ],
)
def test_unusable_text_is_named(content, problem, tmp_path):
    path = tmp_path / "text"
    path.write_bytes(content)
    with pytest.raises(CommandError, match=problem):
        read_text(path)


def test_a_directory_is_not_text(tmp_path):
    with pytest.raises(CommandError, match="Is a directory"):
        read_text(tmp_path)


def test_batches_are_seeded_windows_that_wrap_around_a_short_text():
    text = bytes(range(50))
    batches = make_batches(text, CPU_RECIPE)
    assert all(map(torch.equal, batches, make_batches(text, CPU_RECIPE)))
    lengths = [tokens.shape[1] for tokens in batches]
    assert sorted(lengths) == sorted(list(CPU_RECIPE.lengths) * 5)
    assert all((tokens.diff() % len(text) == 1).all() for tokens in batches)


@pytest.mark.parametrize("recipe", [CPU_RECIPE, GPU_RECIPE])
def test_learning_rate_rises_then_falls(recipe):
    rates = [recipe.learning_rate(step) for step in range(recipe.steps)]
    peak = rates.index(recipe.peak_learning_rate)
    assert rates[:peak] == sorted(rates[:peak])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert 0 < rates[-1] < rates[0] < rates[peak] / 5


def test_step_times_are_split_into_new_and_repeated_lengths():
    times = [(8, 100), (9, 200), (9, 4), (8, 2), (8, 2), (8, 50)]
    assert mean_step_seconds([Step(length, 0.0, time) for length, time in times]) == (150, 3)


def test_the_model_makes_the_calls_that_the_kernels_serve(monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls = []

    def spy(q, k, v, **options):
        calls.append((q.shape, k.shape, options))
        return sdpa(q, k, v, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    run = Run(CPU_RECIPE, nullcontext)
    run.step(make_batches(bundled_text(), CPU_RECIPE)[0])

    assert run.attention_calls == {"forward": CPU_RECIPE.layers, "backward": CPU_RECIPE.layers}
    assert len(calls) == CPU_RECIPE.layers
    for q_shape, k_shape, options in calls:
        assert (q_shape[1], k_shape[1]) == (CPU_RECIPE.heads, CPU_RECIPE.kv_heads)
        assert options["attn_mask"] is None
        assert options["dropout_p"] == 0
        assert options["is_causal"]
        assert options["enable_gqa"]


@pytest.mark.usefixtures("no_gpu")
def test_without_a_gpu_it_trains_and_says_so(tmp_path, capsys):
    path = tmp_path / "[bold]notes:smile:.txt"
    path.write_text(TEXT, encoding="utf-8")
    assert main(["demo", "--text", str(path)]) == 0

    output = capsys.readouterr().out
    assert str(path) in output
    assert "kernels did not run. No card." in output
    assert "speed-up" not in output
    assert figures(output, "last step")[1] < figures(output, "first step")[1] / 2
    assert figures(output, "furthest apart")[2] == 0
    theirs, mine, gap = figures(output, "mean of the last 20")
    assert (theirs, gap) == (mine, 0)
    assert figures(output, "last step")[1] / 2 < mine < figures(output, "first step")[1] / 2
    assert figures(output, "made by the model") == [CPU_RECIPE.steps * CPU_RECIPE.layers] * 2
    assert figures(output, "served by tilewave") == [0, 0]
    served, handed_back = figures(output, "layers")
    assert served == 0 < handed_back
    assert f"FLOPs per step, the mean of {len(CPU_RECIPE.lengths) - 1} steps" in output


@pytest.mark.usefixtures("no_gpu")
def test_steps_and_seed_are_the_users(capsys):
    first_losses = []
    for seed in ("1", "2"):
        assert main(["demo", "--steps", "41", "--seed", seed]) == 0
        output = capsys.readouterr().out
        assert figures(output, "made by the model") == [41 * CPU_RECIPE.layers] * 2
        assert figures(output, "furthest apart")[2] == 0
        first_losses.append(figures(output, "first step")[0])
    assert first_losses[0] != first_losses[1]


def test_unserved_calls_are_an_error_where_the_kernels_should_run(monkeypatch, capsys):
    monkeypatch.setattr(_device, "why_no_kernels", lambda: None)
    monkeypatch.setattr(command, "GPU_RECIPE", replace(CPU_RECIPE, lengths=range(8, 9), steps=2))
    assert main(["demo"]) == 1
    assert "did not serve" in capsys.readouterr().err


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("package", ["transformers", "chardet"])
def test_a_missing_package_gets_one_line(package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["demo", "--text", __file__]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert f"pip install {package}" in message


@pytest.mark.gpu
def test_on_a_gpu_the_losses_agree_and_every_call_is_served(monkeypatch, capsys):
    recipe = replace(GPU_RECIPE, layers=2, lengths=range(500, 700, 77), steps=12)
    monkeypatch.setattr(command, "GPU_RECIPE", recipe)
    assert main(["demo"]) == 0

    output = capsys.readouterr().out
    assert figures(output, "last step")[1] < figures(output, "first step")[1]
    assert figures(output, "furthest apart")[2] < 0.02
    assert figures(output, "served by tilewave") == [recipe.steps * recipe.layers] * 2
    served, handed_back = figures(output, "layers")
    assert served > 0 == handed_back
