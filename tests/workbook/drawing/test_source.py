import html
import re

import IPython.display
import pytest

from gpulab.workbook.drawing.source import show_source


def example(values):
    class Layer:
        def message(self, e):
            doubled = 2 * e

            return doubled

    # fmt: off
    label = max(
        "<script>", "b"
    )
    # fmt: on
    return Layer, label, values


def listing(monkeypatch, *markers):
    shown = []
    monkeypatch.setattr(IPython.display, "display", lambda bundle, raw: shown.append(bundle))
    show_source(example, *markers)
    return shown[0]


def test_a_listing_ends_with_a_whole_statement(monkeypatch):
    assert listing(monkeypatch, "class Layer", "def message")["text/plain"].endswith("\n\n        return doubled")
    assert listing(monkeypatch, "label =", "label =")["text/plain"] == 'label = max(\n    "<script>", "b"\n)'
    assert listing(monkeypatch, "doubled =", "doubled =")["text/plain"] == "doubled = 2 * e"


def test_a_listing_is_escaped_and_never_wrapped(monkeypatch):
    shown = listing(monkeypatch)
    assert "<script>" not in shown["text/html"] and "white-space:pre;" in shown["text/html"]
    assert html.unescape(re.sub("<[^>]*>", "", shown["text/html"])).strip() == shown["text/plain"]


def test_a_marker_that_is_gone_is_named(monkeypatch):
    with pytest.raises(ValueError, match="no line with 'class Layer' in it"):
        listing(monkeypatch, "label =", "class Layer")
