"""The manual's length, its links, and the names of the benchmarks in it."""

import re

import pytest

from benchmarks.__main__ import BENCHMARKS
from tests.support.cluster import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_manual_is_short():
    files = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/values/*")]
    assert sum(len(file.read_text().split()) for file in files) <= 36_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in manual] == []


def test_each_benchmark_is_described_under_its_name():
    text = (ROOT / "docs/benchmarks.md").read_text()
    assert [name for name in BENCHMARKS if f"`{name}`" not in text] == []
