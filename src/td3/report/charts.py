"""SVG charts. Titles and legends are HTML, so user-provided text never reaches Matplotlib."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from td3.errors import import_optional
from td3.report.series import Curve
from td3.types import Array

# Based on Okabe and Ito's colorblind-safe palette.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
TEXT_COLOR, BASELINE_COLOR, LIMIT_COLOR = "#555555", "#8c8c8c", "#c00000"
STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#bbbbbb",
    "axes.labelcolor": TEXT_COLOR,
    "xtick.color": TEXT_COLOR,
    "ytick.color": TEXT_COLOR,
    "grid.color": "#eeeeee",
}


class Line(NamedTuple):
    curve: Curve
    color: str
    is_dashed: bool = False
    is_held: bool = False  # whether each value lasts until the next, as an action does


class Chart(NamedTuple):
    title: str
    caption: str
    image_url: str


def format_tick(value: float, _position: float) -> str:
    for magnitude, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= magnitude:
            return f"{value / magnitude:.6g}{suffix}"
    return f"{value:.6g}"


class ChartRenderer:
    """Renders charts as data URLs. It reuses one Axes, which costs more to create than to draw."""

    def __init__(self) -> None:
        self.matplotlib = import_optional("matplotlib", extra="report")
        from matplotlib.figure import Figure

        with self.matplotlib.rc_context(STYLE):
            self.figure = Figure(figsize=(4.2, 2.5))
            self.axes = self.figure.add_axes((0.135, 0.17, 0.835, 0.8))
            self.axes.grid(True)
            self.axes.set_axisbelow(True)
            self.axes.locator_params(nbins=5)
            self.axes.xaxis.set_major_formatter(format_tick)
            self.axes.yaxis.set_major_formatter(format_tick)

    def render_lines(
        self,
        lines: Sequence[Line],
        x_label: str,
        bounds: Sequence[float] = (),
        limits: Sequence[float] = (),
        y_range: tuple[float, float] | None = None,
    ) -> str:
        """Render `lines` with their confidence bands, dotted `bounds` and dashed red `limits`."""
        for (x, y, band), color, is_dashed, is_held in lines:
            style: dict[str, Any] = (
                {"ls": "--", "lw": 1, "alpha": 0.65} if is_dashed else {"lw": 1.5}
            )
            style["drawstyle"] = "steps-post" if is_held else "default"
            self.axes.plot(x, y, color=color, marker="o" if len(x) == 1 else None, **style)
            if band is not None:
                self.axes.fill_between(x, *band, color=color, alpha=0.15, lw=0)
        for bound in bounds:
            self.axes.axhline(bound, color=TEXT_COLOR, ls=":", lw=1)
        for limit in limits:
            self.axes.axhline(limit, color=LIMIT_COLOR, ls="--", lw=1.2)
        if y_range:
            self.axes.set_ylim(y_range)
        return self._encode_and_clear(x_label)

    def render_heatmap(self, values: Array, x_label: str) -> str:
        """Render [step, feature] `values` in [0, 1], with one row for each feature."""
        step_count, feature_count = values.shape
        self.axes.imshow(
            values.T,
            "RdBu_r",
            vmin=0,
            vmax=1,
            aspect="auto",
            origin="lower",
            extent=(0, step_count, -0.5, feature_count - 0.5),
            interpolation="nearest",
        )
        return self._encode_and_clear(x_label)

    def _encode_and_clear(self, x_label: str) -> str:
        self.axes.set_xlabel(x_label)
        svg = io.BytesIO()
        with self.matplotlib.rc_context(STYLE), np.errstate(all="ignore"):
            self.figure.savefig(svg, format="svg")
        for artist in [*self.axes.lines, *self.axes.collections, *self.axes.images]:
            artist.remove()
        self.axes.relim()
        self.axes.set_autoscale_on(True)
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
