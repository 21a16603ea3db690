"""What has been released keeps its names and its arguments. Add a line to signatures.txt for each new name."""

import ast
import inspect
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import torch

import blocksparse
from api_reference import MODULES, PAGE, own_members, page, signature

LISTED = Path(__file__).with_name("signatures.txt")
RELEASED = Path(__file__).parent / "saved/signatures.txt"


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if callable(thing) else "")
        return
    yield name + signature(thing)
    for member in own_members(thing):
        found = getattr(thing, member)
        yield f"{name}.{member}{signature(found) if inspect.isroutine(found) else ''}"


def public_api():
    modules = {name: import_module(name) for name in MODULES}
    members = [
        (f"{name}.{each}", getattr(module, each))
        for name, module in modules.items()
        for each in module.__all__
    ]
    return [
        line for name, thing in sorted(members, key=lambda pair: pair[0]) for line in describe(name, thing)
    ]


def parameters(line):
    """The names that a line takes by position, and each name's default as text, or None."""
    found = ast.parse(f"def f({line.partition('(')[2] or ')'}: ...").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    names = positional + [each.arg for each in found.kwonlyargs]
    values = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
    if found.vararg:
        positional.append("*")
    if found.kwarg:
        defaults["**"] = "{}"
    return positional, defaults


def takes_every_call_of(old, new):
    (old_order, old_defaults), (order, defaults) = parameters(old), parameters(new)
    return (
        ("(" in old) == ("(" in new)
        and order[: len(old_order)] == old_order
        and all(name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items())
        and all(name in old_defaults for name, value in defaults.items() if value is None)
    )


def test_the_public_api_is_the_listed_one():
    assert public_api() == LISTED.read_text().splitlines()


def test_released_calls_still_fit():
    today = {line.partition("(")[0]: line for line in public_api()}
    for line in RELEASED.read_text().splitlines():
        assert takes_every_call_of(line, today[line.partition("(")[0]]), line


@pytest.mark.parametrize(
    "new", ["f", "f(b=1, *, a)", "f(a)", "f(a, b)", "f(a, b=2)", "f(a, *, b=1)", "f(a, b=1, *, c)"]
)
def test_a_change_that_breaks_a_call_is_seen(new):
    assert not takes_every_call_of("f(a, b=1)", new)


def test_the_reference_is_made_from_the_docstrings():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python tools/api_reference.py"


def test_every_public_module_is_listed():
    found = {path.stem for path in Path(blocksparse.__file__).parent.iterdir() if path.suffix in ("", ".py")}
    assert sorted(f"blocksparse.{name}" for name in found if not name.startswith("_")) == sorted(MODULES[1:])


def test_importing_and_scanning_load_nothing_heavy():
    heavy = ["torch._dynamo", "torch.nn.attention.flex_attention", "transformers", "matplotlib"]
    code = (
        "import sys, torch, blocksparse\n"
        "x = torch.ones(20, requires_grad=True)\n"
        "blocksparse.scan(lambda c, x: (c + x, c), x[0], x)[0].backward()\n"
        f"print([name for name in {heavy} if name in sys.modules])"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


def test_the_version_is_that_of_the_crates():
    manifest = tomllib.loads((Path(__file__).parents[1] / "Cargo.toml").read_text())
    assert blocksparse.__version__ == manifest["workspace"]["package"]["version"]


def test_errors_are_of_the_promised_kinds():
    assert issubclass(blocksparse.ScanError, RuntimeError)
    assert issubclass(blocksparse.UnsupportedError, RuntimeError)
    assert issubclass(blocksparse.PatternError, ValueError)
    assert issubclass(blocksparse.Loop, torch.nn.Module)
