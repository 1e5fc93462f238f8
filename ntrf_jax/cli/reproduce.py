"""Compute and draw the paper's Figure 1."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from ntrf_jax.cli import options
from ntrf_jax.cli.options import COUNT, option, ranged

if TYPE_CHECKING:
    from ntrf_jax.cli.results import ResultFolder

FILES = ("figure1.png", "figure1.pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    options.add_common(parser, "reproduce")
    option(parser, "--widths", COUNT, [64, 256, 1024, 4096], "hidden widths", metavar="M")
    option(
        parser, "--radii", ranged(float, 0), [0.5 * 2**k for k in range(8)], "radii", metavar="R"
    )
    option(parser, "--seeds", COUNT, 1, "initializations per width")
    option(
        parser, "--solver", str, "newton", "sgd is the paper's method", choices=("newton", "sgd")
    )
    ratios = [k / 20 for k in range(11)]
    option(parser, "--flip-ratios", ranged(float, 0, 1), ratios, "shares of labels to flip")
    option(parser, "--repeats", COUNT, 20, "draws of the flipped labels per ratio")


def run(args: argparse.Namespace, folder: "ResultFolder") -> None:
    """Run the command."""
    from ntrf_jax.cli.terminal import progress_bar, say, show_preparation
    from ntrf_jax.experiments.figure1 import check_figure_fits, noise_curve, radius_curve
    from ntrf_jax.plots.caption import data_caption
    from ntrf_jax.plots.figure1 import plot_figure1
    from ntrf_jax.progress import prefixed

    task = options.load_task(args)
    check_figure_fits(task, args.depth, args.widths, len(args.flip_ratios) * args.repeats)
    data = task.describe()
    folder.begin(data)
    say(f"{data_caption(data)}, depth {args.depth}")
    show_preparation(data)
    with progress_bar() as progress:
        at_width = partial(
            radius_curve,
            task,
            depth=args.depth,
            radii=args.radii,
            seeds=options.seeds(args),
            solver=args.solver,
        )
        by_noise = partial(
            noise_curve,
            task,
            depth=args.depth,
            flip_ratios=args.flip_ratios,
            repeats=args.repeats,
            seed=args.seed,
            progress=prefixed(progress, "label noise"),
        )
        noise = partial(folder.part, "label_noise", by_noise)
        curves = folder.by_width(args.widths, at_width, progress, task.x.shape, meanwhile=noise)
        noise = noise()
    folder.finish("figure1", plot_figure1(data, args.depth, curves, noise))
    _show(curves, noise)


def _show(curves: list[dict[str, Any]], noise: dict[str, Any]) -> None:
    import numpy as np

    from ntrf_jax.cli.terminal import say, show_table, with_spread

    def cell(curve: dict[str, Any], i: int) -> str:
        lower, upper, certified = (
            np.array(curve[k])[:, i] for k in ("lower", "upper", "certified")
        )
        if not certified.all():
            return f"{lower.mean():.3g} to {upper.mean():.3g}"
        # Show only digits that the gap of max(1e-4 relative, 1e-6) supports.
        digits = int(np.clip(np.log10(upper.mean() + 1e-300) + 6, 0, 3))
        return with_spread(upper, f"#.{digits}g") if digits else "< 1e-05"

    radii = enumerate(zip(curves[0]["radii"], curves[0]["radius_term"], strict=True))
    show_table(
        "Theorem 3.3: least (4/n) × total loss in the NTRF class",
        ["R", *(f"m = {curve['width']}" for curve in curves), "LR/√n"],
        ([f"{r:g}", *(cell(c, i) for c in curves), f"{term:.3g}"] for i, (r, term) in radii),
    )
    rows = zip(noise["flip_ratios"], noise["complexity"], noise["infimum"], strict=True)
    show_table(
        "Corollary 3.10",
        ["flipped", "complexity", "first draw", "its infimum"],
        (
            [f"{r:g}", with_spread(c, ".4f"), f"{float(c[0]):.4f}", f"{float(i):.4f}"]
            for r, c, i in rows
        ),
    )
    if pairs := next(filter(None, noise["conflicts"]), None):
        say(f"Duplicates with opposite labels make a value infinite, such as examples {pairs[0]}.")
    say("\nBoth bounds have unspecified constants: they measure the data and guarantee nothing.")
