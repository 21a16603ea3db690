"""Writes docs/api.md from the signatures and docstrings of the public names. A test keeps the page current."""

import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

MODULES = ["blocksparse", "blocksparse.nn", "blocksparse.hf", "blocksparse.deepspeed", "blocksparse.demo"]
PAGE = Path(__file__).parent.parent / "docs/api.md"


def signature(function):
    """Without annotations, which differ between versions of Python."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    named = [
        each.replace(default=each.default.__name__) if inspect.isroutine(each.default) else each
        for each in bare
    ]
    return str(inspect.Signature(named))


def own_members(kind):
    bases = [base for base in kind.__mro__ if base.__module__.startswith("blocksparse")]
    return sorted({member for base in bases for member in vars(base) if not member.startswith("_")})


def as_markdown(docstring):
    """A section such as "Args:" becomes a list."""

    def listed(section):
        lines = textwrap.dedent(section[2]).splitlines()
        items = [
            re.sub(r"^([\w, *]+): ", r"- `\1`: ", line) if section[1] == "Args" else line for line in lines
        ]
        return f"{section[1]}:\n\n" + "\n".join(items) + "\n"

    return re.sub(
        r"^(Args|Returns):\n((?:    .*\n?)+)", listed, inspect.cleandoc(docstring), flags=re.M
    ).strip()


def entries(name, thing):
    is_class = inspect.isclass(thing)
    takes_arguments = inspect.isroutine(thing) or (is_class and not issubclass(thing, BaseException))
    yield f"### {name}"
    if takes_arguments:
        yield f"`{name}{signature(thing)}`"
    yield as_markdown(thing.__doc__)
    members = []
    for member in own_members(thing) if is_class else ():
        found = getattr(thing, member)
        is_own = isinstance(found, property) or (inspect.isroutine(found) and not inspect.isbuiltin(found))
        if is_own and found.__doc__:
            call = "" if isinstance(found, property) else signature(found)
            members.append(
                f"- `{member}{call}`: " + textwrap.indent(as_markdown(found.__doc__), "  ").lstrip()
            )
    if members:
        yield "\n".join(members)


def page():
    parts = ["# API reference", "`python tools/api_reference.py` makes this page from the docstrings."]
    for module in map(import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(thing := getattr(module, name)) and not isinstance(thing, str):
                parts += entries(name, thing)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
