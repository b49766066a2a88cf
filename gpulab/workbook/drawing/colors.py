"""Colors by name, so that a contender keeps its own from figure to figure."""

from collections.abc import Iterable

# Okabe and Ito's colors, and then some of Paul Tol's, which the color-blind can tell apart.
# The yellow is darker than theirs, so that a thin line in it shows on white.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#C9B400", "#444444"]
MORE_COLORS = ["#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#661100", "#DDCC77"]


class Palette:
    """Gives each new name the color that the fewest names have, and remembers it."""

    def __init__(self, reserved: dict[str, str]) -> None:
        self.given = dict(reserved)
        self.free = [color for color in COLORS + MORE_COLORS if color not in reserved.values()]

    def color_of(self, name: str, beside: Iterable[str] = ()) -> str:
        """`beside` names the others in the figure, whose colors a new name avoids."""
        if name not in self.given:
            in_figure, in_use = [self.given.get(other) for other in beside], list(self.given.values())
            self.given[name] = min(self.free, key=lambda color: (color in in_figure, in_use.count(color)))
        return self.given[name]


# Names that several lessons use are the same in all of them.
CONTENDERS = Palette({"gpulab": COLORS[0], "gpulab, short": COLORS[4], "scipy": COLORS[7], "scipy, tuned": "#999999"})
PROFILE_GROUPS = Palette({"search": COLORS[0], "matrix products": COLORS[1], "LayerNorm": COLORS[2]})
color_of = CONTENDERS.color_of
