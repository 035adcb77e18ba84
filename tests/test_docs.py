"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.support.ranks import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- fragment -->\n+)?^```python\n(.*?)^```", re.M | re.S)


def blocks(page, fragments):
    found = BLOCK.findall(page.read_text())
    return [code for marker, code in found if bool(marker) == fragments]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, fragments=False)], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, fragments=False)))
    assert not run_python(["page.py"], with_store=True).having("training goes on")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_fragments_parse_and_name_only_what_exists(page):
    for code in blocks(page, fragments=True):
        compile(code, page.name, "exec")
        for line in re.findall(r"^from stepwatch\S* import [\w, ]+", code, re.M):
            if "mindspore" not in line:  # It has an environment and tests of its own.
                exec(line, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
