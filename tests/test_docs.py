"""The examples in the README and in docs/ run, and the links between the pages lead somewhere."""

import re
from pathlib import Path

import pytest

from blocksparse._scan.lower.ops import load_all
from blocksparse._scan.lower.table import TABLE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md"]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        # The blank lines make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", EXAMPLE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_list_of_operations_is_the_engines_table():
    load_all()
    groups = {entry.group: [] for entry in TABLE.values()}
    for name in sorted(TABLE):
        groups[TABLE[name].group].append(f"`{name}`")
    table = "\n".join(f"| {group} | {', '.join(names)} |" for group, names in sorted(groups.items()))
    assert table in (ROOT / "docs/scan-operations.md").read_text(), f"the page's table should be:\n{table}"


def test_the_index_lists_every_example():
    index = (ROOT / "examples/README.md").read_text()
    assert [path.name for path in (ROOT / "examples").glob("*.py") if f"({path.name})" not in index] == []
