"""The paper's Figure 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntrf_jax.experiments.summary import mean_and_spread
from ntrf_jax.plots.caption import data_caption
from ntrf_jax.plots.style import BLUE, ORANGE, band, label, log_x, ramp, sheet

_LEAST_LOSS = r"$\inf_f\ \frac{4}{n} \sum_i \ell(y_i f(x_i))$"


def plot_figure1(
    data: Mapping[str, Any],
    depth: int,
    radius_curves: Sequence[Mapping[str, Any]],
    noise: Mapping[str, Any],
) -> Figure:
    """Draw the records of `radius_curve` and `noise_curve` for the data of `Task.describe`."""
    title = f"{data_caption(data)}, depth L = {depth}"
    figure, (by_radius, by_distance, by_noise) = sheet(title, 1, 3)
    for panel, key in ((by_radius, "radii"), (by_distance, "distances")):
        for curve, colour in zip(radius_curves, ramp(len(radius_curves)), strict=True):
            upper, lower = (np.asarray(curve[end], float).T for end in ("upper", "lower"))
            band(panel, curve[key], upper, color=colour, label=f"$m$ = {curve['width']}")
            if not np.all(curve["certified"]):
                band(panel, curve[key], lower, color=colour, linestyle=":", label="its lower bound")
        log_x(panel, [curve[key] for curve in radius_curves], mark=key == "radii")
        panel.set_ylim(bottom=0)
    label(by_radius, "(a) Theorem 3.3's first term", "radius $R$", _LEAST_LOSS)
    label(by_distance, "(b) The same, by distance travelled", r"$R/\sqrt{m}$", _LEAST_LOSS)
    seeds = len(radius_curves[0]["upper"])
    note = (
        "one seed: its offset decides\nthe order at small R"
        if seeds == 1
        else f"mean ± sd of {seeds} seeds"
    )
    by_radius.legend(frameon=False, fontsize=8.5, title=note, title_fontsize=8.5)
    _plot_noise(by_noise, noise)
    return figure


def _plot_noise(panel: Axes, noise: Mapping[str, Any]) -> None:
    ratios, complexity = noise["flip_ratios"], np.asarray(noise["complexity"], float)
    order = np.argsort(ratios)
    shares, first = np.asarray(ratios)[order], complexity[order, 0]
    mean, spread = mean_and_spread(complexity[order])
    name = f"mean ± sd of {complexity.shape[1]} draws"
    panel.fill_between(
        shares, mean - spread, mean + spread, color=BLUE, alpha=0.25, lw=0, label=name
    )
    panel.plot(shares, first, "o-", color=BLUE, ms=3.5, lw=1, label="complexity of the first draw")
    infimum = np.asarray(noise["infimum"], float)
    panel.plot(ratios, infimum, "x", color=ORANGE, label=r"its infimum over $\tilde y$")
    if infinite := np.isinf(complexity).any(axis=1).sum():
        note = f"infinite at {infinite} of {len(ratios)} ratios:\nno function fits the labels"
        panel.text(0.03, 0.97, note, transform=panel.transAxes, va="top", fontsize=8.5)
    panel.set_ylim(bottom=0)
    label(
        panel,
        "(c) Corollary 3.10",
        "share of labels flipped",
        r"$\sqrt{y^\top \Theta^{-1} y\,/\,n}$",
    )
    panel.legend(frameon=False, fontsize=8.5, loc="lower right")
