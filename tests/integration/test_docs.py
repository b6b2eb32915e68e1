"""The manual: its samples run, its links lead somewhere, and its reference is current."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

import wolfling as wf
from wolfling.compress import factorization, pruning, recipes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_a_pages_samples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "samples.py"
    script.write_text("\n".join(samples(page)), "utf-8")
    assert runpy.run_path(str(script)).keys() & {"wf", "lab"}


@every_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_docstrings_examples_run():
    results = [doctest.testmod(module) for module in (factorization, pruning, recipes)]
    assert sum(result.attempted for result in results)
    assert not any(result.failed for result in results)


def test_the_reference_is_current_and_complete():
    expected = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == expected
    assert all(f"### {name}\n" in expected for name in wf.__all__)
