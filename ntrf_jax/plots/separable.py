"""Appendix A's figure."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ntrf_jax.plots.style import BLUE, GREY, ORANGE, band, label, log_x, ramp, sheet


def plot_separable(title: str, rates: Mapping[str, Any], layers: Mapping[str, Any]) -> Figure:
    """Draw the records of `error_rates` and `layer_comparison`."""
    figure, (by_size, by_margin, by_layer) = sheet(title, 1, 3)
    sizes, margins, errors = (np.asarray(rates[k], float) for k in ("sizes", "margins", "errors"))
    for gamma, values, colour in zip(margins, errors, ramp(len(margins)), strict=True):
        band(by_size, sizes, values, color=colour, label=rf"$\gamma$ = {gamma:g}")
    for power, style in ((2, "--"), (4, ":")):
        rate = errors[0, 0].mean() * (sizes / sizes[0]) ** (-1 / power)
        by_size.plot(sizes, rate, style, color=GREY, label=rf"$n \propto \epsilon^{{-{power}}}$")
    band(by_margin, margins, errors[:, -1], color=BLUE, label=f"$n$ = {sizes[-1]:,.0f}")
    rate = errors[0, -1].mean() * margins[0] / margins
    by_margin.plot(margins, rate, "--", color=GREY, label=r"$\epsilon \propto 1/\gamma$")
    for key, colour in (("last_layer", ORANGE), ("all_layers", BLUE)):
        by_layer.plot(
            layers["radii"], layers[key], "o-", color=colour, ms=3.5, label=key.replace("_", " ")
        )
    for panel, values in ((by_size, sizes), (by_margin, margins), (by_layer, layers["radii"])):
        log_x(panel, values)
    by_size.set_yscale("log")
    by_margin.set_yscale("log")
    label(by_size, "Error against sample size", "$n$", r"expected error $\epsilon$")
    label(by_margin, "Error against margin", r"$\gamma$", r"expected error $\epsilon$")
    label(by_layer, "Theorem 3.3's first term", "radius $R$", "least (4/n) × total loss")
    return figure
