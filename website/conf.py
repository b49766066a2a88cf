"""Sphinx's settings for `make site`. The pages are the repository's own files, so their relative links hold."""

import re
from pathlib import Path

from sphinx.application import Sphinx

HERE = Path(__file__).parent

project = "gpulab"
release = re.findall(r'__version__ = "(.+)"', (HERE.parent / "gpulab/__init__.py").read_text())[0]

# The last of these puts MathJax into the site, so that reading it needs no other server.
extensions = ["myst_nb", "sphinx_copybutton", "sphinx-mathjax-offline"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "notebooks/*.ipynb", "docs/*.md", "data/*.md"]
exclude_patterns = [".*", "build"]

nb_execution_mode = "off"  # show the stored outputs
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 6  # at every level, with the ids that GitHub gives
smartquotes = False  # or --flag would be set with a dash
suppress_warnings = ["misc.highlighting_failure"]  # a block of Python may hold a !command

html_theme = "furo"
html_title = f"gpulab {release}"
html_show_copyright = False
html_use_index = False
html_sourcelink_suffix = ""  # a lesson's source is then a notebook that opens
html_static_path = ["static"]
html_css_files = ["lessons.css"]
html_extra_path = ["index.html"]


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Sphinx wants the list of pages on the first one. It is added here, so that the README stays plain Markdown."""
    if page == root_doc:
        source[0] += "\n" + (HERE / "navigation.md").read_text()


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
