"""The figure of `ntrf train`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ntrf_jax.experiments.summary import mean_and_spread
from ntrf_jax.experiments.training import ERRORS
from ntrf_jax.plots.style import BLUE, GREEN, GREY, ORANGE, band, label, ramp, sheet


def plot_training(title: str, study: Mapping[str, Any], terms: Mapping[str, Any]) -> Figure:
    """Draw the records of `training_study` and `theorem_terms`."""
    figure, (curves, errors, theorem) = sheet(title, 1, 3)
    steps = study["steps"]
    for i, colour in enumerate(ramp(len(steps))):
        failed = np.count_nonzero(np.asarray(study["diverged_at"][i]) >= 0)
        name = rf"$\eta m$ = {steps[i]:.3g}" + (f" ({failed} diverged)" if failed else "")
        running = np.transpose(study["running_online_error"][i])
        band(curves, study["examples_seen"], running, color=colour, marker="", label=name)
    curves.set(xscale="log", ylim=(0, min(1.01, curves.get_ylim()[1])))
    curves.xaxis.set_major_formatter("{x:,g}")
    colours = BLUE, "#56B4E9", GREEN, ORANGE, GREY
    shown = [(k, c) for k, c in zip(ERRORS, colours, strict=True) if study[k] is not None]
    for i, (key, colour) in enumerate(shown):
        mean, spread = mean_and_spread(study[key])
        places = np.arange(len(steps)) + 0.8 * ((i + 0.5) / len(shown) - 0.5)
        errors.bar(places, mean, 0.75 / len(shown), yerr=spread, color=colour, label=ERRORS[key])
    errors.set_xticks(range(len(steps)), [f"{step:.3g}" for step in steps])
    errors.set_ylim(0, 1.6 * errors.get_ylim()[1])  # room for the legend
    for panel in (curves, errors):
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    mean, spread = mean_and_spread(terms["upper"])
    theorem.bar(
        ["least loss", r"$LR/\sqrt{n}$", r"$\sqrt{\log(1/\delta)/n}$"],
        [float(mean), terms["radius_term"], terms["confidence_term"]],
        yerr=[float(spread), np.nan, np.nan],
        color=GREY,
    )
    label(curves, "Online error so far", "examples seen", "error")
    note = ", guarantee withheld" if study["withheld"] else ""
    label(errors, f"Mean ± sd over seeds{note}", r"step $\eta m$", "error")
    label(theorem, f"Theorem 3.3 at $R$ = {terms['radius']:g}", "constants unspecified", "term")
    return figure
