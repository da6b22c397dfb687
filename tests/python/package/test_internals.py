"""What tilewave relies on in torch and transformers, and they do not promise to keep."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewave
from tilewave import _internals
from tilewave._transformers import forward, keywords

PARTS = [
    pkgutil.resolve_name(f"tilewave._internals.{module.name}:PART")
    for module in pkgutil.iter_modules(_internals.__path__)
]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.title)
def test_torch_has_every_private_name(part):
    for name in part.names:
        name.get()


WITHOUT_NAMES = """
import re, sys, types, pytest, torch, torch.distributed.tensor.parallel

def raises(path):
    return pytest.raises(ImportError, match=re.escape(f"{path}, which torch {torch.__version__} "))

del torch.nn.Module._wrapped_call_impl
resolve = vars(torch._C._distributed_c10d).pop("_resolve_process_group")
# From a copy of its module, since torch's own code needs it, and would follow a change of name.
copy = sys.modules["torch._library.custom_ops"] = types.ModuleType("copy")
vars(copy).update(vars(torch._library.custom_ops))
del copy.CustomOpDef

import tilewave
x = torch.ones(1, 1, 2, 8)
with tilewave.enable():
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
assert torch.equal(tilewave.attention(x, x, x), x)

with raises("Module._wrapped_call_impl.__code__"), tilewave.FlopMeter():
    pass
with raises("CustomOpDef"):
    tilewave.register_flop_formula(torch.ops.aten.mm, len)
with raises("_resolve_process_group"):
    tilewave.distributed
torch._C._distributed_c10d._resolve_process_group = resolve
tilewave.distributed  # It needs none of the meter's names.
"""


def test_a_missing_name_stops_only_the_part_that_needs_it():
    subprocess.run([sys.executable, "-c", WITHOUT_NAMES], check=True, timeout=300)


def private_names(source):
    """Those that the file does not define, and that are neither Python's nor our operators."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    known = {"_asdict", "_fields", "_getframe", "_make", "_replace"}
    known |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    known |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "ops")}
    found = {node.attr for node in attributes if re.match(r"_[^_]", node.attr)} - known
    texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            texts += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
    return found | {text for text in texts if re.match(r"\.?torch[\w.]*\._[^_]", str(text))}


def test_no_other_module_uses_a_private_name():
    for line in ("x._y", "import torch._y", "from torch.x import _y", "load('torch._y')"):
        assert private_names(line)
    for path in Path(tilewave.__file__).parent.rglob("*.py"):
        if path.parent.name != "_internals":
            assert not private_names(path.read_text()), f"{path} must take them from _internals"


def test_every_keyword_that_a_model_gives_its_attention_is_known():
    """At run time an unknown one may get only a warning, so a new one needs a decision here."""
    models = Path(pytest.importorskip("transformers").__file__).with_name("models")
    known = {*inspect.signature(forward.attention_forward).parameters, *keywords.REFUSED}
    given = {}
    for path in models.glob("*/modeling_*.py"):
        for call in re.findall(r"(?s)attention_interface(\(\n.*?\n *\))", path.read_text()):
            named = ast.parse(f"f{call}", mode="eval").body.keywords
            given |= {keyword.arg: path.name for keyword in named if keyword.arg}
    assert "scaling" in given
    assert {name: given[name] for name in given.keys() - known - keywords.UNDERSTOOD} == {}
