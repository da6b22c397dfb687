"""The README and docs/: examples run, commands parse and links lead somewhere.

docs/contributing.md has the conventions that a page follows for this.
"""

import inspect
import pkgutil
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import tilewave
from ranks import GLOO_2, NCCL_2
from tilewave.cli import build_parser

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
STATED_OUTPUT = re.compile(r"\s*print\(.*\)  # (.*)")
LINK = re.compile(r"\]\(([^)\s]+)\)")


class Block(NamedTuple):
    page: Path
    line: int  # That of the opening fence.
    language: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def all_blocks():
    for page in PAGES:
        text = page.read_text("utf-8")
        for match in FENCED.finditer(text):
            yield Block(page, text.count("\n", 0, match.start()) + 1, *match.groups())


def blocks(language):
    return [block for block in all_blocks() if block.language == language]


def test_no_block_escapes_the_checks():
    languages = {block.language for block in all_blocks()}
    assert {"python", "sh", "cpp"} <= languages <= {"python", "sh", "cpp", "cmake", "text"}
    fences = sum(page.read_text("utf-8").count("```") for page in PAGES)
    assert fences == 2 * len(list(all_blocks()))


def printed_by(block, device):
    """Runs the block, and returns what it printed, by line of the page."""
    printed = {}

    def record(*values):
        printed[inspect.currentframe().f_back.f_lineno] = " ".join(map(str, values))

    # The blank lines make a traceback point into the page.
    code = "\n" * block.line + block.code.replace('"cuda"', f'"{device}"')
    tilewave.stats(reset=True)
    exec(compile(code, block.page, "exec"), {"__name__": "__main__", "print": record})
    return printed


def stated_by(block, device):
    """What the block says that it prints. No kernel serves a call on the CPU."""
    is_substituted = device == "cpu" and '"cuda"' in block.code
    return {
        number: match[1]
        for number, line in enumerate(block.code.splitlines(), block.line + 1)
        if (match := STATED_OUTPUT.fullmatch(line)) and not (is_substituted and "stats()" in line)
    }


def python_cases():
    for block in blocks("python"):
        yield pytest.param(block, "cpu", id=f"{block}-cpu")
        if '"cuda"' in block.code:
            yield pytest.param(block, "cuda", id=f"{block}-cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("block", "device"), list(python_cases()))
def test_python_prints_what_it_says(block, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stated = stated_by(block, device)
    assert stated, "an example needs a line such as: print(out.shape)  # torch.Size([2, 8])"
    if "init_device_mesh" in block.code:
        by_rank = {"cpu": GLOO_2, "cuda": NCCL_2}[device].run(printed_by, block, device)
    else:
        by_rank = [printed_by(block, device)]
    for printed in by_rank:
        assert {number: printed.get(number) for number in stated} == stated


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc, for CUDA's headers")
@pytest.mark.parametrize("block", blocks("cpp"), ids=str)
def test_cpp_compiles(block, tmp_path):
    source = tmp_path / "example.cpp"
    source.write_text(f'#line {block.line + 1} "{block.page}"\n{block.code}')
    # nvcc hands a .cpp file to the host compiler, with the toolkit's folders.
    flags = ["-std=c++20", f"-I{ROOT / 'include'}", "-Xcompiler=-fsyntax-only,-Wall,-Werror"]
    done = subprocess.run(
        ["nvcc", *flags, "-c", source], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def tilewave_commands():
    """The arguments of each `tilewave ...` and `... -m tilewave ...` in a shell block."""
    for block in blocks("sh"):
        for line in block.code.replace("\\\n", " ").splitlines():
            command = r"(?:^|&& |; | -m )(?:\w+=\S* )*(?:\S*/)?tilewave ([^&;|>#]+)"
            for arguments in re.findall(command, line):
                yield pytest.param(shlex.split(arguments), id=f"{block} {arguments.strip()}")


@pytest.mark.parametrize("arguments", list(tilewave_commands()))
def test_command_parses(arguments):
    try:
        is_accepted = callable(build_parser().parse_args(arguments).run)
    except SystemExit as ending:  # Also how --help and --version end.
        is_accepted = ending.code == 0
    assert is_accepted


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """Of its headings, by GitHub's rule."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    relative = [link for link in LINK.findall(prose(page)) if "://" not in link]
    assert [link for link in relative if not leads_somewhere(link, page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_names_exist(page):
    for name in re.findall(r"`(tilewave(?:\.\w+)+)[`(]", prose(page)):
        assert pkgutil.resolve_name(name) is not None


def test_pages_that_the_code_names_exist():
    named = {
        name
        for folder in ("examples", "include", "python", "src", "tools")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".h", ".cpp", ".cuh", ".cu")
        for name in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
