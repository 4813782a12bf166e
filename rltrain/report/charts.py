"""Learning curves as pictures. They hold no text of the user's: titles and legends are the page's."""

import base64
import io
from collections.abc import Sequence

import numpy as np

from rltrain.errors import require
from rltrain.report.groups import Curve

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#8c510a")
"""For the best groups. More than these could not be told apart, so the others are grey."""
GREY = "#c4c8cc"


def colour(rank: int) -> str:
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def chart(curves: Sequence[Curve | None], axis_label: str, *, width: float, height: float) -> str:
    """An SVG as a data URL, from a curve for each group, best first."""
    figure = require("matplotlib.figure", extra="report").Figure(figsize=(width, height))
    figure.subplots_adjust(left=0.7 / width, right=1 - 0.2 / width, bottom=0.5 / height, top=1 - 0.2 / height)
    axes = figure.add_subplot()
    for rank, curve in reversed(list(enumerate(curves))):
        if curve is None:
            continue
        style = {"color": colour(rank), "linewidth": 1.6 if rank < len(COLOURS) else 0.7}
        whole = curve.runs == curve.runs.max()
        axes.plot(curve.x, np.where(whole, curve.middle, np.nan), marker="o" if whole.sum() == 1 else "", **style)
        if not whole.all():
            axes.plot(curve.x, curve.middle, linestyle=":", **style)
        if rank < len(COLOURS):
            axes.fill_between(curve.x, curve.low, curve.high, color=colour(rank), alpha=0.15, linewidth=0)
    axes.set_xlabel(axis_label, fontsize=9)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", extra="report").EngFormatter(sep=""))
    axes.locator_params(nbins=5)
    axes.tick_params(labelsize=9, length=0)
    axes.grid(color="#e8eaec")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
