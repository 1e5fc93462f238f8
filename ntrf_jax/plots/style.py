"""What all figures share."""

import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from ntrf_jax.experiments.summary import mean_and_spread

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#666666"


def sheet(
    title: str,
    rows: int,
    columns: int,
    *,
    width: float = 4,
    height: float = 3.3,
    fitted: bool = True,
) -> tuple[Figure, list[Axes]]:
    """Return a titled figure and its panels. It needs no display and leaves pyplot alone.

    Unless they are `fitted` to the labels, the margins are fixed, which is twice as quick to draw.
    """
    # The title holds users' text, and matplotlib's own wrapping would parse it as mathematics.
    lines = [textwrap.fill(line, int(9.5 * width * columns)) for line in title.splitlines()]
    heading = 0.4 if fitted else 0.5 + 0.22 * len("\n".join(lines).splitlines())
    size = width * columns, height * rows + heading
    figure = Figure(figsize=size, layout="constrained" if fitted else None)
    if not fitted:
        figure.subplots_adjust(0.07, 0.85 / size[1], 0.98, 1 - heading / size[1], hspace=0.4)
    figure.suptitle("\n".join(lines), parse_math=False)
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.6)
        panel.set_axisbelow(True)
    return figure, panels


def label(panel: Axes, title: str, x: str, y: str, *, legend: bool = True) -> None:
    """Title a panel and its axes, and add a legend if any curve has a name."""
    panel.set_title(title, loc="left", fontsize=10.5, y=1)  # a given y saves measuring the ticks
    panel.set(xlabel=x, ylabel=y)
    if legend and panel.get_legend_handles_labels()[0]:
        panel.legend(frameon=False, fontsize=8.5)


def ramp(count: int) -> np.ndarray:
    """Return ordered colours that stay distinct in greyscale."""
    return colormaps["viridis"](np.linspace(0.85, 0, count) if count > 1 else [0.3])


def band(panel: Axes, x: ArrayLike, repeats: ArrayLike, **style: Any) -> None:
    """Draw the mean of `repeats`, shape (points, repeats), with one standard deviation shaded."""
    order = np.argsort(x)
    x = np.asarray(x, float)[order]
    mean, spread = (part[order] for part in mean_and_spread(repeats))
    (line,) = panel.plot(x, mean, **{"marker": "o", "markersize": 3.5, **style})
    panel.fill_between(x, mean - spread, mean + spread, color=line.get_color(), alpha=0.2, lw=0)


def log_x(panel: Axes, values: ArrayLike, *, mark: bool = True) -> None:
    """Use a logarithmic x axis that still shows 0, with ticks at the values if they are few."""
    values = np.unique(np.asarray(values, float))
    if values[0] > 0:
        panel.set_xscale("log")
    elif len(values) > 1:
        panel.set_xscale("symlog", linthresh=values[1], linscale=0.4)
    if mark and len(values) <= 9:
        panel.set_xticks(
            values, [f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in values]
        )
        panel.xaxis.set_minor_locator(NullLocator())
