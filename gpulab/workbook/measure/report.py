"""Output that differs from run to run. It is shown as HTML, which nbval is told not to compare."""

import html
import sys


def note(text: str) -> None:
    """Show a line that holds a time, a size or a device name. `print` is for what must never change."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        print(text)
    else:
        page = f'<p class="mathjax_ignore">{html.escape(text)}</p>'
        shell.display_pub.publish({"text/plain": "<note>", "text/html": page})


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_seconds(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{format_number(value)} {unit}"


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
