"""Runs each page's Python blocks in order, on real ranks."""

import ast
import dataclasses
import importlib
import inspect
import os
import re
from pathlib import Path

import pytest

from tests.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
# Ranks, whether the page expects an open process group, and how many blocks come before its fragments.
JOBS = {
    "frameworks": (2, False, None),
    "exactness": (2, True, None),
    "rings": (3, False, 1),
    "tutorial": (1, False, 0),  # tests/takeover/test_tutorial.py runs its commands
    "failures": (1, False, 0),
    "preemption": (1, False, 0),
    # tests/groups runs these on several ranks.
    "images": (1, False, 0),
    "graphs": (1, False, 0),
    "transducers": (1, False, 0),
}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def _run(blocks):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    names = {"__name__": "__main__"}
    for block in blocks:
        exec(block, names)
    return len(blocks)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.stem)
def test_code_runs(page):
    world, init, whole = JOBS.get(page.stem, (1, False, None))
    blocks = blocks_of(page)
    assert all(ast.parse(block).body for block in blocks)
    assert run_ranks(_run, world, blocks[:whole], init=init) == [len(blocks[:whole])] * world


def test_links_lead_somewhere():
    for page in [*PAGES, *ROOT.glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], page.name


def test_the_index_lists_every_page():
    listed = re.findall(r"^- \[.*?\]\((.*?)\)", (ROOT / "docs/index.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {page.name for page in PAGES} - set(listed) == {"index.md"}


def _undescribed(public):
    """The parameters that a docstring does not name, under `Args:` or in backticks."""
    text = inspect.cleandoc(public.__doc__ or "")
    if re.search(r"Made by `|arguments (are those )?of `", text):
        return []
    if dataclasses.is_dataclass(public):  # the reference shows a field's help, and leaves out what repr does
        fields = dataclasses.fields(public)
        text += "".join(f"`{one.name}`" for one in fields if "help" in one.metadata or not one.repr)
    try:
        parameters = inspect.signature(public).parameters.values()
    except ValueError:  # an exception class
        parameters = []
    names = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    missing = [name for name in names if not re.search(rf"^ +(\w+, )*{name}(, \w+)*:|`{name}\b", text, re.MULTILINE)]
    return missing if text else ["the docstring"]


@pytest.mark.parametrize("package", ["rankwise", "lightning_ext", "accelerate_ext", "accelerate_ext.trainer"])
def test_the_reference_describes_every_option(package):
    module = importlib.import_module(package)
    members = {name: getattr(module, name) for name in module.__all__}
    gaps = {name: _undescribed(one) for name, one in members.items() if inspect.isclass(one) or inspect.isfunction(one)}
    assert {name: missing for name, missing in gaps.items() if missing} == {}
