"""Compare the empirical with the analytic kernel, and the network with its linearization."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from ntrf_jax.cli import options
from ntrf_jax.cli.options import COUNT, POSITIVE, option

if TYPE_CHECKING:
    from ntrf_jax.cli.results import ResultFolder

FILES = ("compare.png", "compare.pdf")
_ROWS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    options.add_common(parser, "compare", at_most=_ROWS)
    option(parser, "--widths", COUNT, [64, 256, 1024], "hidden widths", metavar="M")
    option(parser, "--seeds", COUNT, 8, "initializations per width")
    option(parser, "--step", POSITIVE, 1.0, "a step size that learns features, as η·m")
    text = "a step size of the lazy regime, as η·m (default: Theorem 3.3's at R = 1, or 1/√n)"
    option(parser, "--lazy-step", POSITIVE, None, text)


def run(args: argparse.Namespace, folder: "ResultFolder") -> None:
    """Run the command."""
    from ntrf_jax.cli.terminal import progress_bar, say, show_preparation
    from ntrf_jax.experiments.comparison import analytic_reference, compare_width, kernel_summary
    from ntrf_jax.experiments.summary import fitted_slope, mean_and_spread
    from ntrf_jax.plots.caption import data_caption
    from ntrf_jax.plots.comparison import plot_comparison

    task = options.load_task(args, at_most=_ROWS)
    data = task.describe()
    folder.begin(data)
    title = f"{data_caption(data)}, depth {args.depth}"
    say(title)
    show_preparation(data)
    reference = analytic_reference(task, args.depth)
    analytic = folder.part("analytic", lambda: kernel_summary(reference, task.y))
    steps = {"lazy_step": args.lazy_step or len(task.x) ** -0.5, "step": args.step}
    study = partial(
        compare_width, task, reference, depth=args.depth, seeds=options.seeds(args), **steps
    )
    with progress_bar() as progress:
        records = folder.by_width(args.widths, study, progress, task.x.shape)
    errors = mean_and_spread([record["kernel_error"] for record in records])[0]
    slope = folder.part("slope", lambda: fitted_slope([r["width"] for r in records], errors))
    # Earlier releases ran one step size alone.
    regimes = [(steps["lazy_step"], [r.get("lazy") for r in records]), (args.step, records)]
    regimes = [(step, runs) for step, runs in regimes if all(runs)]
    folder.finish("compare", plot_comparison(title, analytic, records, regimes))
    _show(records, regimes, slope, options.seeds(args))
    alignments = {f"m = {r['width']}": r.get("alignment") for r in records}
    alignments["infinite width"] = analytic.get("alignment")
    if known := [f"{a:.3f} at {name}" for name, a in alignments.items() if a is not None]:
        say(f"Centred alignment with the labels, for the first seed: {', '.join(known)}.")


def _show(records: list[Any], regimes: list[Any], slope: float | None, seeds: range) -> None:
    from ntrf_jax.cli.terminal import say, show_table, with_spread
    from ntrf_jax.experiments.comparison import relative_gaps

    widths = [record["width"] for record in records]
    errors = [with_spread(record["kernel_error"], ".1%") for record in records]
    title = f"Mean ± sd over {len(seeds)} seeds"
    show_table(title, ["m", "error of the first kernel"], zip(widths, errors, strict=True))

    def row(width: int, run: dict[str, Any]) -> list[Any]:
        share = with_spread(relative_gaps(run)[-1], ".1%") if "output_size" in run else "-"
        gap, drift = run["output_gap"][-1], run["kernel_drift"][-1]
        return [width, with_spread(gap, ".3g"), share, with_spread(drift, ".1%")]

    for step, runs in regimes:
        header = ["m", "output gap", "as a share of the outputs", "kernel drift"]
        show_table(f"At the end of a pass with η·m = {step:.3g}", header, map(row, widths, runs))
        for width, run in zip(widths, runs, strict=True):
            for seed, stop in zip(seeds, run["diverged_at"], strict=True):
                if stop >= 0:
                    say(f"m = {width}, seed {seed} diverged at step {stop}.")
    if slope is not None:
        say(f"\nThe kernel's relative Frobenius error goes like m^{slope:.2f} (theory: m^-0.5).")
