"""`tilewave doctor`: what this machine has, whether tilewave works on it, and what to do if not."""

import argparse
import ctypes
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import tilewave
from tilewave import _device, _library
from tilewave._commands import launch, rank_check
from tilewave._commands.layer_check import compare_layers
from tilewave._commands.run import check_entry_point
from tilewave._commands.terminal import CommandError, check_meter_settings, plain_console
from tilewave._fuse.tensors import has_kernels
from tilewave._library import ops
from tilewave.bench.attention import throughput
from tilewave.bench.contenders import TILEWAVE_ENABLED
from tilewave.bench.failures import WrongResultError, first_line
from tilewave.bench.kernel_table import GEMM
from tilewave.bench.workloads import Workload
from tilewave.distributed import _nccl as nccl_settings
from tilewave.distributed._call import Collective
from tilewave.distributed._group import Group, name_ranks

_OPTIONAL = {
    "transformers": "demo, bench",
    "chardet": "demo --text",
    "peft": "bench train",
    "matplotlib": "plots",
}
_ATTENTION = Workload(
    name="doctor", batch=2, heads=4, kv_heads=2, q_len=333, kv_len=333, head_dim=128, causal=True
)
_OLDEST_CUDA = 12
_PRODUCT = (264, 520, 136)
_CUDA = torch.device("cuda")
_REBUILD = "Build and install tilewave again, and report this output if that does not help."
_NO_CUDA = "not checked, for lack of a torch with CUDA"
_NO_KERNELS = "not checked, for lack of the kernels"
_OPERATIONS: dict[str, Collective] = {
    "All-reduce": "all_reduce",
    "Reduce-scatter": "reduce_scatter",
    "All-gather": "all_gather",
    "All-to-all": "all_to_all",
}
_UNTIL_THEN = "Until then PyTorch's kernels run, and the meter works."


class Finding(NamedTuple):
    """One line of the report. With `advice`, it is a problem."""

    text: str
    advice: str | None = None


class Driver(NamedTuple):
    """NVIDIA's driver, and the newest CUDA that it runs."""

    version: str
    cuda: tuple[int, int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` that of `tilewave doctor`."""
    parser.description = (
        "Print the GPU and the versions that matter, run each kernel once against a reference, "
        "and say what to do about each problem. The exit status is 1 if there is one. "
        "Started as `torchrun --nproc-per-node 8 -m tilewave doctor`, it also checks and times "
        "tensor parallelism across the ranks."
    )


def run(_arguments: argparse.Namespace) -> int:
    """Each line is printed as it is known, so that a check which hangs can be told."""
    checks: dict[str, Callable[[], Finding]] = {
        "Python": lambda: Finding(f"{platform.python_version()} ({sys.executable})"),
        "tilewave": _package,
        "Kernels": _kernels,
        "torch": _torch,
        "Driver": _driver,
        "GPU": _gpu,
        "NCCL": _nccl,
        "Optional": _optional,
        "Autoload": _autoload,
        "Meter": _meter,
        "Attention": lambda: _on_hopper(_attention),
        "Layers": _layers,
        "GEMM": lambda: _on_hopper(_gemm),
    }
    if _has_ranks():
        rank, ranks = launch.rank_and_ranks()
        if rank == 0:
            plain_console().print(f"Connecting {ranks} ranks.")
        problems = _check_with_ranks(checks)
    else:
        rank, problems = 0, [label for label in checks if _show(label, _outcome(checks[label]))]
    if problems and rank == 0:
        raise CommandError(f"the doctor found a problem with: {', '.join(problems)}")
    if rank == 0:
        plain_console().print("\nNo problems found.")
    return 0  # The first rank speaks for all: torchrun would end it when another has failed.


def _has_ranks() -> bool:
    """A cluster's shell may set RANK and WORLD_SIZE for a process that no other will join."""
    return dist.is_torchelastic_launched() and launch.rank_and_ranks()[1] > 1


def _show(label: str, finding: Finding, width: int = 10) -> bool:
    """Whether it is a problem."""
    console, (text, advice) = plain_console(), finding
    console.print(f"{label:<{width}} {text}", style="red" if advice else None, soft_wrap=True)
    if advice:
        console.print(f"{'':<{width}} To do: {advice}", style="bold", soft_wrap=True)
    return advice is not None


def _check_with_ranks(checks: dict[str, Callable[[], Finding]]) -> list[str]:
    """Each rank checks its own GPU. The first prints its own line, or any rank's problem."""
    has_gpu = torch.cuda.is_available()
    device, problems = launch.take_own_gpu() if has_gpu else torch.device("cpu"), []
    with launch.whole_group("nccl" if has_gpu else "gloo") as group:
        sizes = rank_check.SIZES[device.type]
        title = f"{group.size}, over {'NCCL' if has_gpu else 'gloo'}, with products of {sizes}"
        steps = {label: partial(_outcome, check) for label, check in checks.items()}
        steps["Ranks"] = partial(Finding, title)
        steps |= {label: partial(_operation, group, device, c) for label, c in _OPERATIONS.items()}
        for label, step in steps.items():
            findings = [Finding(*fields) for fields in group.exchange(step())]
            shown = next((finding for finding in findings if finding.advice), findings[0])
            if shown.advice:
                problems.append(label)
                sharers = [rank for rank, finding in enumerate(findings) if finding == shown]
                if len(sharers) < group.size:
                    shown = shown._replace(text=f"on {name_ranks(sharers)}: {shown.text}")
            if group.rank == 0:
                _show(label, shown, max(map(len, steps)))
    return problems


def _operation(group: Group, device: torch.device, collective: Collective) -> Finding:
    """Any other error ends the run, since the ranks may be out of step."""
    try:
        return Finding(rank_check.check_operation(group, device, collective))
    except WrongResultError as error:
        return Finding(
            f"wrong: {error}", "Do not use tilewave.distributed, and report this output."
        )


def _outcome(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except WrongResultError as error:
        return Finding(f"wrong: {error}", _REBUILD)
    except Exception as error:  # Whatever one check meets, the others still have something to say.
        text = f"failed: {first_line(error)}"
        if "out of memory" in text:
            return Finding(text, "Free the GPU: nvidia-smi lists the processes that use it.")
        return Finding(text, _REBUILD)


def _package() -> Finding:
    """Its library has loaded, or the command would have ended with the reason."""
    folder = Path(tilewave.__file__).parent
    return Finding(f"{tilewave.__version__}, built for {_library.build.target()} ({folder})")


def _kernels() -> Finding:
    if lack := _library.build.lack():
        return Finding(lack, f"{_library.build.advice()} {_UNTIL_THEN}")
    return Finding("built for compute capability 9.0, and the layers for 8.0 and later")


def _torch() -> Finding:
    cuda = torch.version.cuda
    return Finding(f"{torch.__version__}, {f'for CUDA {cuda}' if cuda else 'without CUDA'}")


def find_driver() -> Driver | None:
    """From the driver's management library, which answers even where CUDA cannot start."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    version, cuda = ctypes.create_string_buffer(80), ctypes.c_int()
    failed = nvml.nvmlSystemGetDriverVersion(version, len(version))
    failed |= nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
    nvml.nvmlShutdown()
    if failed:
        return None
    return Driver(version.value.decode(), (cuda.value // 1000, cuda.value % 1000 // 10))


def _driver() -> Finding:
    if torch.version.cuda is None:
        return Finding(_NO_CUDA)
    driver, works = find_driver(), torch.cuda.is_available()
    needed = int(torch.version.cuda.partition(".")[0])
    install = f"Install an NVIDIA driver for CUDA {needed}"
    if driver is None and works:
        return Finding("works, but does not give its version")
    if driver is None:
        return Finding(
            "none found, or it does not answer",
            f"{install}, and see that nvidia-smi works. Start a container with `--gpus all`.",
        )
    text = f"{driver.version}, for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    # NVIDIA's compatibility package lets an older driver work.
    if works or driver.cuda[0] >= needed:
        return Finding(text)
    if driver.cuda[0] >= _OLDEST_CUDA:
        install += f", or a torch for CUDA {driver.cuda[0]} and then tilewave again, from source"
    return Finding(text, f"{install}.")


def _gpu() -> Finding:
    choose = "If this machine has one, see that CUDA_VISIBLE_DEVICES names it first."
    if torch.version.cuda is None:
        return Finding(_NO_CUDA)
    if obstacle := _device.why_no_hopper():
        return Finding(obstacle, f"Use an H100 or H200. {_UNTIL_THEN} {choose}")
    card = torch.cuda.get_device_properties()
    count = torch.cuda.device_count()
    is_alone = not _has_ranks()
    others = f"; the first of {count}, and the only one checked" if count > 1 and is_alone else ""
    return Finding(
        f"{card.name}, compute capability {card.major}.{card.minor}, "
        f"{card.total_memory / 2**30:.0f} GiB{others}"
    )


def _nccl() -> Finding:
    if _library.build.lack():
        return Finding(_NO_KERNELS)
    if (version := ops._nccl_version()) == 0:
        return Finding(
            "not loaded by torch, or older than 2.18",
            "Install a torch that comes with NCCL. Only tilewave.distributed needs it.",
        )
    text = f"{version // 10000}.{version // 100 % 100}.{version % 100}"
    if not (voiding := nccl_settings.voiding_variables()):
        return Finding(text)
    causes = " and ".join(f"{name}={value}" for name, value in voiding.items())
    caps = nccl_settings.Settings.of_this_rank().caps
    if caps:
        return Finding(f"{text}; under {causes}, no plan leaves NCCL fewer than {caps[0]} SMs")
    return Finding(
        f"{text}; under {causes}, no cap on its SMs holds, so overlap is planned without "
        "tilewave's GEMM"
    )


def _optional() -> Finding:
    def state(package: str) -> str:
        try:
            return f"{package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            return f"no {package} (for {_OPTIONAL[package]})"

    return Finding(", ".join(map(state, _OPTIONAL)))


def _autoload() -> Finding:
    try:
        check_entry_point()
    except CommandError as error:
        problem, _, remedy = str(error).rpartition(": ")
        return Finding(problem, f"{remedy[0].upper()}{remedy[1:]}.")
    return Finding("TILEWAVE=1 and `tilewave run` can take effect")


def _meter() -> Finding:
    try:
        check_meter_settings()
    except CommandError as error:
        return Finding(str(error), "Correct the variable, or unset it.")
    with tilewave.FlopMeter() as meter:
        torch.ones(3, 5) @ torch.ones(5, 7)
    if (counted := meter.total()) != (expected := 2 * 3 * 5 * 7):
        return Finding(f"counted {counted} FLOPs in a product of {expected}", _REBUILD)
    return Finding("counts a product exactly")


def _on_hopper(check: Callable[[], Finding]) -> Finding:
    if _library.build.lack():
        return Finding(_NO_KERNELS)
    return Finding("not checked, for lack of a Hopper GPU") if _device.why_no_hopper() else check()


def _attention() -> Finding:
    throughput.check(TILEWAVE_ENABLED, *throughput.make_problem(_ATTENTION, torch.bfloat16, _CUDA))
    return Finding("forward and backward under enable() match a float32 reference")


def _layers() -> Finding:
    if _library.build.lack():
        return Finding(_NO_KERNELS)
    if not (torch.cuda.is_available() and has_kernels(_CUDA)):
        return Finding("not checked, for lack of a GPU of compute capability 8.0 or later")
    compare_layers(_CUDA)
    return Finding("the kernels of fuse() are as accurate as PyTorch's, in both passes")


def _gemm() -> Finding:
    calls = GEMM.calls(_PRODUCT, "x @ w.T", torch.bfloat16, _CUDA)
    GEMM.check({name: calls[name] for name in ("cuBLAS", "tilewave")})
    return Finding("matches cuBLAS")
