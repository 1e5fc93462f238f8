"""The figure of `ntrf compare`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from ntrf_jax.experiments.comparison import relative_gaps
from ntrf_jax.experiments.summary import fitted_slope
from ntrf_jax.plots.style import BLUE, GREY, band, label, log_x, ramp, sheet


def plot_comparison(
    title: str,
    analytic: Mapping[str, Any],
    records: Sequence[Mapping[str, Any]],
    regimes: Sequence[tuple[float, Sequence[Mapping[str, Any]]]],
) -> Figure:
    """Draw the analytic kernel's `kernel_summary` and the records of `compare_width`.

    `regimes` has each step size with its part of those records.
    """
    figure, (error, spectra, entries, side_by_side, *training) = sheet(title, 2, 4, width=3.6)
    widths = np.array([record["width"] for record in records])
    errors = np.array([record["kernel_error"] for record in records], float)
    slope = fitted_slope(widths, errors.mean(axis=1))
    name = "mean ± sd" + ("" if slope is None else f", slope {slope:.2f}")
    band(error, widths, errors, color=BLUE, label=name)
    rate = errors[0].mean() * (widths / widths[0]) ** -0.5
    error.plot(widths, rate, "--", color=GREY, label=r"$m^{-1/2}$")
    log_x(error, widths)
    error.set_yscale("log")
    for part in (error.yaxis.set_major_formatter, error.yaxis.set_minor_formatter):
        part(PercentFormatter(1, 0))

    ranks, limit = 1 + np.arange(len(analytic["spectrum"])), np.array(analytic["entries"])
    for record, colour in zip(records, ramp(len(records)), strict=True):
        style = {"color": colour, "label": f"$m$ = {record['width']}"}
        spectra.loglog(ranks, np.array(record["spectrum"], float), **style)
        entries.plot(limit.ravel(), np.ravel(record["entries"]), ".", ms=2.5, **style)
    spectra.loglog(
        ranks, np.array(analytic["spectrum"], float), "--", color="black", label="analytic"
    )
    for axis in (spectra.xaxis, spectra.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(NullLocator())
    entries.plot(*[[limit.min(), limit.max()]] * 2, "--", color="black")

    both = np.c_[limit, np.full((len(limit), 2), np.nan), records[-1]["entries"]]
    bar = {"location": "bottom", "shrink": 0.7, "label": "kernel value Θ(x, x′)"}
    figure.colorbar(side_by_side.imshow(both), ax=side_by_side, **bar)
    side_by_side.set_axis_off()
    label(error, "Empirical against analytic kernel", "width $m$", "relative Frobenius error")
    label(spectra, "Spectra (first seed)", "rank", "eigenvalue")
    label(entries, f"Entries of {len(limit)} rows (first seed)", "analytic", "empirical")
    label(side_by_side, f"Analytic, and $m$ = {widths[-1]}, by label", "", "")
    for panel in training[2 * len(regimes) :]:
        panel.remove()
    for (step, runs), gap, drift in zip(regimes, training[::2], training[1::2], strict=False):
        has_scale = "output_size" in runs[0]
        for width, run, colour in zip(widths, runs, ramp(len(runs)), strict=True):
            style, seen = {"color": colour, "label": f"m = {width}"}, run["examples_seen"]
            band(gap, seen, relative_gaps(run) if has_scale else run["output_gap"], **style)
            band(drift, seen, run["kernel_drift"], **style)
        for panel in (drift, gap):
            panel.set_ylim(bottom=0)
        for panel in (drift, gap)[: 1 + has_scale]:
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        unit, name = "rms difference" + " / rms output" * has_scale, f"η·m = {step:.2g}"
        label(gap, f"{name}: gap to the linearization", "examples seen", unit)
        label(drift, f"{name}: drift of the kernel", "examples seen", "relative Frobenius change")
    return figure
