"""What has been released keeps its names and its arguments. Add a line to the saved list for each new name."""

import inspect
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import torch

import blocksparse
from api_reference import MODULES, PAGE, own_members, page, signature

SAVED = Path(__file__).parent / "saved/signatures.txt"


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


def test_the_public_api_is_the_saved_one():
    assert public_api() == SAVED.read_text().splitlines()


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
