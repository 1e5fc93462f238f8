"""Measure the quantities that the paper's lemmas bound."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from ntrf_jax.cli import options
from ntrf_jax.cli.options import COUNT, POSITIVE, option, ranged

if TYPE_CHECKING:
    from ntrf_jax.cli.results import ResultFolder

FILES = ("lemmas.png", "lemmas.pdf")
_ROWS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    options.add_common(parser, "lemmas", at_most=_ROWS)
    option(parser, "--widths", ranged(int, 2), [64, 256, 1024], "hidden widths", metavar="M")
    option(parser, "--distances", POSITIVE, [0.01, 0.03, 0.1, 0.3, 1], "values of ω = R/√m")
    option(parser, "--seeds", COUNT, 2, "initializations per width")
    option(parser, "--step", POSITIVE, 1.0, "η·m of the SGD run whose displacement is used")


def run(args: argparse.Namespace, folder: "ResultFolder") -> None:
    """Run the command."""
    from ntrf_jax.cli.terminal import progress_bar, say, show_preparation
    from ntrf_jax.experiments.lemmas import measure_lemmas
    from ntrf_jax.plots.caption import data_caption
    from ntrf_jax.plots.lemmas import plot_lemmas

    task = options.load_task(args, at_most=_ROWS)
    data = task.describe()
    folder.begin(data)
    title = f"{data_caption(data)}, depth {args.depth}"
    say(title)
    show_preparation(data)
    distances, seeds = sorted(set(args.distances)), options.seeds(args)
    study = partial(
        measure_lemmas, task, depth=args.depth, distances=distances, seeds=seeds, step=args.step
    )
    with progress_bar() as progress:
        records = folder.by_width(args.widths, study, progress, task.x.shape)
    folder.finish("lemmas", *plot_lemmas(title, records))
    _show(records)


def _show(records: list[dict[str, Any]]) -> None:
    import numpy as np

    from ntrf_jax.cli.terminal import say, show_table
    from ntrf_jax.experiments.exponents import Records, exponents, proved_parts, ratios
    from ntrf_jax.experiments.lemmas import QUANTITIES

    def span(records: Records, name: str) -> str:
        values = ratios(records, name)
        return f"{values.min():z.2g} to {values.max():z.2g}" if values.size else "-"

    def row(name: str) -> list[str]:
        found, said = (
            ["-" if e is None else f"{e:z.2f}" for e in exponents(records, kind, name)]
            for kind in ("measured", "stated")
        )
        spans = span(records, name), span(proved_parts(records), name)
        return [QUANTITIES[name], *spans, *map("{} ({})".format, found, said)]

    show_table(
        "Measured against stated sizes. Exponents are fitted to the worst perturbation",
        ["lemma", "measured / stated", "in the proved range", "in m (stated)", "in ω (stated)"],
        map(row, QUANTITIES),
    )
    say(
        "\nStated sizes take every constant as 1, so a ratio far below 1 shows a loose lemma. For "
        "Lemma 4.2 it is Lemma 4.1's measured error. "
        f"They are proved for ω below about {records[-1]['proved_distance']:.0e}; "
        f"SGD went {np.mean(records[-1]['sgd_distance']):.2g} at m = {records[-1]['width']}."
    )
