"""The manual: its samples and the docstrings' examples run, and its links lead somewhere."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch

import wolfling as wf

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


def name(page):
    return page.relative_to(ROOT).as_posix()


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=name)
def test_a_pages_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "samples.py"
    script.write_text("\n".join(samples(page)), "utf-8")
    assert runpy.run_path(str(script)).keys() & {"wf", "lab"}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_docstrings_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(
        importlib.import_module(module),
        extraglobs={"torch": torch, "nn": torch.nn, "wf": wf},
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
    )
    assert attempted
    assert not failed


@pytest.mark.parametrize("public", wf.__all__)
def test_each_public_name_has_an_example_and_a_place_in_the_reference(public):
    reference = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    assert f"::: wolfling.{public}\n" in reference
    assert ">>> " in getattr(wf, public).__doc__


def test_the_manual_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    assert {name(page).removeprefix("docs/") for page in PAGES[1:]} <= set(listed)
