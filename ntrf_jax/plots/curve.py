"""The figure of `ntrf curve`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ntrf_jax.plots.caption import data_caption
from ntrf_jax.plots.style import BLUE, GREEN, ORANGE, label, sheet


def plot_curve(data: Mapping[str, Any], record: Mapping[str, Any]) -> Figure:
    """Draw the errors with their band and bounds, and the complexity of every prefix."""
    figure, (errors, complexity) = sheet(data_caption(data), 1, 2)
    n, sizes, unit = data["n"], record["sizes"], 100 if record["classes"] else 1
    mean, lower, upper = (unit * np.array(record[key]) for key in ("errors", "lower", "upper"))
    shown = np.unique(np.geomspace(min(sizes[0], n / 4), n, 1000).round().astype(int))
    errors.plot(sizes, mean, "o-", color=BLUE, markersize=3.5, label="on the next rows")
    errors.fill_between(sizes, lower, upper, color=BLUE, alpha=0.2, lw=0)
    if record["test_errors"]:
        tested = unit * np.array(record["test_errors"])[shown - 1]
        errors.plot(shown, tested, color=ORANGE, linewidth=1, label="on the test rows")
    if record["guarantee"]:
        bound, held = unit * record["guarantee"]["bound"], record["hold_out"]
        errors.plot([n // 2, n], [bound, bound], "--", color=GREEN, label="guarantee")
        errors.plot(held["size"], unit * held["bound"], "v", color=GREEN, label="hold-out bound")
    if mean.min() > 0 and mean.max() > 10 * mean.min():
        errors.set_yscale("log")
        errors.yaxis.set_major_formatter("{x:g}")
        errors.yaxis.set_minor_formatter("")
        if mean.max() < 1000 * mean.min():
            errors.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        errors.set_ylim(bottom=0)
    label(errors, "Error", "training rows", "%" if record["classes"] else "mean squared error")
    complexity.plot(shown, np.array(record["complexity"])[shown - 1], color=BLUE)
    complexity.set_ylim(bottom=0)
    label(complexity, f"Complexity, with ridge {record['ridge']:g}", "training rows", "")
    for panel in (errors, complexity):
        panel.set_xscale("log")
    return figure
