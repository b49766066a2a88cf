"""A link to a section must reach it on GitHub, on the site and in JupyterLab.

The first two give the heading "Fixed shapes" the id `fixed-shapes`. JupyterLab gives it `Fixed-shapes`, so it needs
an anchor with the other id above the heading.
"""

import re
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from markdown_it import MarkdownIt

from tests.helpers import ROOT

PAGES = sorted(
    path for pattern in ("*.md", "docs/*.md", "data/*.md", "notebooks/*.ipynb") for path in ROOT.glob(pattern)
)


def markdown_of(page):
    if page.suffix != ".ipynb":
        return page.read_text()
    return "\n\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")


def blocks_of(page):
    """Each heading, paragraph and table cell, as its HTML tag and its parsed text."""
    tokens = MarkdownIt().enable("table").parse(markdown_of(page))
    return [(opening.tag, text) for opening, text in zip(tokens, tokens[1:], strict=False) if text.type == "inline"]


def links_of(page):
    """The local addresses of a page's links and pictures."""
    parts = [part for _, text in blocks_of(page) for part in text.children]
    addresses = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
    return [unquote(address) for address in addresses if address and not urlsplit(address).scheme]


def sections_of(page):
    """For each heading's id on GitHub, whether JupyterLab knows the heading by that id too."""
    sections, previous = {}, ""
    for tag, text in blocks_of(page):
        if re.fullmatch(r"h\d", tag):
            title = "".join(part.content for part in text.children if part.type in ("text", "code_inline"))
            in_jupyterlab = title.replace(" ", "-")
            on_github = re.sub(r"[^\w-]", "", in_jupyterlab.lower())
            sections.setdefault(on_github, in_jupyterlab == on_github or previous == anchor(on_github))
        previous = text.content
    return sections


def anchor(section):
    return f'<a id="{section}"></a>'


def faults_of(page):
    for link in links_of(page):
        file, _, section = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists():
            yield f"{link}: there is no such file"
        elif section and target.suffix == ".ipynb":
            yield f"{link}: JupyterLab ignores anchors in a lesson that it has just opened, so link to the whole lesson"
        elif section and section not in sections_of(target):
            yield f"{link}: {target.name} has no such heading"
        elif section and not sections_of(target)[section]:
            yield f"{link}: JupyterLab needs {anchor(section)} above that heading, between empty lines"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_has_its_target(page):
    faults = list(faults_of(page))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "link, fault",
    [
        ("page.md#the-skins-cost", None),
        ("page.md#run_kernel", None),
        ("https://example.org/page.md#limits", None),
        ("gone.md", "no such file"),
        ("page.md#Limits", "no such heading"),
        ("page.md#a-comment", "no such heading"),
        ("lesson.ipynb#limits", "link to the whole lesson"),
        ("page.md#limits", 'JupyterLab needs <a id="limits"></a>'),
    ],
)
def test_a_faulty_link_is_found(tmp_path, link, fault):
    blocks = [anchor("the-skins-cost"), "## The skin's cost", "## `run_kernel`", "## Limits", "```\n# a comment\n```"]
    (tmp_path / "page.md").write_text("\n\n".join(blocks))
    lesson = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(f"See [this]({link}).")])
    nbformat.write(lesson, tmp_path / "lesson.ipynb")
    assert [fault in found for found in faults_of(tmp_path / "lesson.ipynb")] == ([True] if fault else [])
