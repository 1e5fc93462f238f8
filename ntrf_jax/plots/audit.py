"""The figure of `ntrf audit`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ntrf_jax.plots.caption import data_caption
from ntrf_jax.plots.style import BLUE, GREY, ORANGE, label, sheet

_IMAGES_PER_ROW, _MOST_CLASSES_NAMED = 12, 20


def plot_audit(
    data: Mapping[str, Any], record: Mapping[str, Any], images: np.ndarray | None
) -> Figure:
    """Draw an audit's record, and the top suspects among the source's `images`."""
    drawable = images is not None and images.shape[3:] in ((), (1,), (3,), (4,))
    figure, panels = sheet(data_caption(data), 1 + drawable, 3)
    complexity, suspicion, confusion = panels[:3]
    values = np.array([record["distinct_complexity"], record["shuffled_complexity"]], float)
    bars = complexity.bar(
        ["given", "shuffled"], np.nan_to_num(values, posinf=0), color=[BLUE, GREY]
    )
    complexity.bar_label(bars, [f"{value:.3f}" for value in values])
    label(complexity, "Complexity" + " without conflicts" * bool(record["conflicts"]), "labels", "")
    _plot_suspects(suspicion, record)
    _plot_confusion(confusion, record)
    if images is not None and drawable:
        area = panels[3].get_gridspec()[1, :].subgridspec(3, _IMAGES_PER_ROW)  # pyright: ignore
        for panel in panels[3:]:
            panel.remove()
        ranking = record["ranking"]
        for rank, index in enumerate(ranking["index"][: 3 * _IMAGES_PER_ROW]):
            panel, image = figure.add_subplot(area[rank]), images[index].astype(float)
            panel.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray_r")
            change = f"{_short(ranking['label'][rank])} → {_short(ranking['suggested'][rank])}"
            colour = "black" if rank < len(record["suspects"]) else GREY
            panel.set_title(
                f"{ranking['row'][rank]}: {change}",
                fontsize=7,
                pad=2,
                color=colour,
                parse_math=False,
            )
            panel.set_axis_off()
        figure.supxlabel("Most suspect first, as row: label → suggested label", fontsize=10)
    return figure


def _plot_suspects(panel: Axes, record: Mapping[str, Any]) -> None:
    """Show the measure by which the suspects were chosen."""
    ranking, cutoff = record["ranking"], record["cutoff"]
    values, axis, title = (
        ranking["suspicion"],
        "suspicion",
        f"Suspects: {len(record['suspects']):,}",
    )
    if cutoff is None and ranking["probability"][0] is None:
        title = "Labels near random, or features weak"
    elif cutoff is None:
        values, axis, cutoff = ranking["probability"], "probability that the label is wrong", 0.5
    panel.hist(values, bins=40, range=None if axis == "suspicion" else (0, 1), color=BLUE, log=True)
    panel.set_ylim(bottom=0.5)  # so that a bar of one row shows
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.yaxis.set_minor_locator(NullLocator())
    if cutoff is not None:
        panel.axvline(cutoff, color=ORANGE, linestyle="--", label="cut-off")
    label(panel, title, axis, "rows")


def _short(name: Any) -> str:
    return str(name) if len(str(name)) <= 12 else f"{str(name)[:11]}…"


def _plot_confusion(panel: Axes, record: Mapping[str, Any]) -> None:
    counts = np.array(record["confusion"])
    panel.imshow(np.log1p(counts), cmap="Blues", aspect="auto", vmin=0)
    panel.grid(visible=False)
    if len(counts) <= _MOST_CLASSES_NAMED:
        names = list(map(_short, record["classes"]))
        turn = 45 * (max(map(len, names)) * len(names) > 36)
        panel.set_xticks(range(len(names)), names, rotation=turn, parse_math=False)
        panel.set_yticks(range(len(names)), names, parse_math=False)
        for i, j in np.argwhere(counts).tolist():
            colour = "white" if counts[i, j] > counts.max() ** 0.6 else "black"
            panel.text(
                j,
                i,
                str(counts[i, j]),
                ha="center",
                va="center",
                color=colour,
                fontsize=min(10, 65 / len(names)),
            )
    title = f"Leave-one-out error {record['leave_one_out_error']:.1%}"
    label(panel, title, "predicted from the other rows", "label")
