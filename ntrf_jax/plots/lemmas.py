"""The figures of `ntrf lemmas`: a summary, and a page for each lemma."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from ntrf_jax.experiments.exponents import Records, exponents, lemma_slices, proved_parts, ratios
from ntrf_jax.experiments.lemmas import QUANTITIES
from ntrf_jax.plots.style import BLUE, GREEN, GREY, ORANGE, label, log_x, sheet

_CURVES = (("random", GREEN), ("one example's gradient", ORANGE), ("SGD's displacement", BLUE))


def plot_lemmas(title: str, records: Records) -> list[Figure]:
    """Draw the records of `measure_lemmas`."""
    lemmas = itertools.groupby(QUANTITIES, lambda name: QUANTITIES[name].split()[0])
    pages = [_page(f"Lemma {number}: {title}", list(names), records) for number, names in lemmas]
    return [_summary(title, records), *pages]


def _summary(title: str, records: Records) -> Figure:
    note = "Stated sizes take every constant as 1. For Lemma 4.2 it is Lemma 4.1's measured error."
    figure, (*by_axis, sizes) = sheet(f"{title}\n{note}", 1, 3, height=4.4)
    rows = np.arange(len(QUANTITIES))
    found, said = (
        np.array([exponents(records, kind, name) for name in QUANTITIES], float).T
        for kind in ("measured", "stated")
    )
    for panel, measured, stated, axis in zip(
        by_axis, found, said, ("width m", "distance ω"), strict=True
    ):
        panel.hlines(rows, measured, stated, color=GREY, linewidth=1)
        panel.plot(stated, rows, "o", color="black", markerfacecolor="white", ms=8, label="stated")
        panel.plot(measured, rows, "o", color=BLUE, ms=4.5, label="measured")
        label(
            panel, f"Exponent of the {axis}", "fitted to the worst perturbation", "", legend=False
        )
    for part, marker, colour, name in (
        (records, "s", ORANGE, "at the distances asked for"),
        (proved_parts(records), "x", GREEN, "inside the proved range"),
    ):
        if part:
            worst = [_worst_ratio(part, quantity) for quantity in QUANTITIES]
            sizes.plot(worst, rows, marker, color=colour, ms=5, label=name)
    sizes.axvline(1, color="black", linewidth=1)
    sizes.set_xscale("log")
    sizes.xaxis.set_major_formatter("{x:g}")
    sizes.xaxis.set_minor_locator(NullLocator())
    label(sizes, "Measured over stated size", "worst case, if above 0", "", legend=False)
    for panel in (*by_axis, sizes):
        panel.set_yticks(rows, list(QUANTITIES.values()) if panel is by_axis[0] else [])
        panel.set_ylim(len(rows) - 0.5, -0.5)
    lines = [*by_axis[0].lines, *sizes.lines[:-1]]
    figure.legend(handles=lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _worst_ratio(records: Records, name: str) -> float:
    values = ratios(records, name)
    worst = values.min() if name == "least_hidden" else values.max(initial=0)
    return worst if worst > 0 else np.nan


def _page(title: str, names: list[str], records: Records) -> Figure:
    widest, widths = records[-1], [record["width"] for record in records]
    note = "Worst case over rows and layers, mean over seeds. Only values above rounding are drawn."
    figure, panels = sheet(f"{title}\n{note}", len(names), 2, width=5.5, fitted=False)
    distances, proved = widest["distances"], proved_parts(records[-1:])
    for name, by_width, by_distance in zip(names, panels[::2], panels[1::2], strict=True):
        cuts = [lemma_slices(records, kind, name) for kind in ("measured", "stated")]
        _curves(by_width, name, widths, cuts[0][0], cuts[1][0], named=True)
        _curves(by_distance, name, distances, cuts[0][1], cuts[1][1])
        if proved:
            found, said = (lemma_slices(proved, kind, name)[1] for kind in ("measured", "stated"))
            _curves(by_distance, name, proved[0]["distances"], found, said)
        log_x(by_width, widths)
        by_distance.set_xscale("log")
        by_distance.xaxis.set_major_locator(LogLocator(100))
        by_distance.xaxis.set_major_formatter("{x:g}")
        by_distance.xaxis.set_minor_locator(NullLocator())
        limit, went = widest["proved_distance"], np.mean(widest["sgd_distance"])
        by_distance.axvspan(limit / 10, limit, color=GREY, alpha=0.15, lw=0, label="proved range")
        by_distance.axvline(went, color=GREY, linestyle=":", label="how far SGD went")
        heading, middle = QUANTITIES[name].split(maxsplit=1)[1], distances[len(distances) // 2]
        label(by_width, heading, f"width m, at ω = {middle:g}", "", legend=False)
        label(by_distance, heading, f"distance ω = R/√m, at m = {widths[-1]}", "", legend=False)
        for panel in (by_width, by_distance):
            _scale(panel)
    handles = [line for panel in panels[:2] for line in panel.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="lower center", ncols=6, frameon=False, fontsize=8.5)
    return figure


def _curves(
    panel: Axes,
    name: str,
    x: list[float],
    measured: np.ndarray,
    stated: np.ndarray,
    named: bool = False,
) -> None:
    is_shared = np.allclose(stated, stated[0], atol=0)
    for values, sizes, (curve, colour) in zip(measured, stated, _CURVES, strict=True):
        values, sizes = (np.where(a > 0, a, np.nan) for a in (values, sizes))
        panel.plot(x, values, "o-", color=colour, ms=3.5, label=curve * named)
        panel.plot(x, sizes, "--", color="black" if is_shared else colour, lw=1)
    text = "Lemma 4.1's measured error" if name == "convexity" else "stated, with constant 1"
    panel.plot([], [], "--", color="black", lw=1, label=text * named)


def _scale(panel: Axes) -> None:
    low, high = panel.dataLim.intervaly
    if 0 < 20 * low < high:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_locator(NullLocator())
