"""Run Algorithm 1, and report its errors and their guarantee."""

import argparse
import contextlib
from typing import TYPE_CHECKING, Any

from ntrf_jax.cli import options
from ntrf_jax.cli.options import COUNT, POSITIVE, option, ranged
from ntrf_jax.cli.startup import compiling_quickly

if TYPE_CHECKING:
    from ntrf_jax.cli.results import ResultFolder
    from ntrf_jax.data.tasks import Task

FILES = ("train.png", "train.pdf")
_HELD_OUT_SHARE = 0.2
# Weights and kernel entries, times the rows that visit them.
_MOST_SMALL_WORK = 2e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    options.add_common(parser, "train")
    option(parser, "--width", COUNT, 256, "hidden width", metavar="M")
    option(parser, "--seeds", COUNT, 3, "runs per step size")
    option(
        parser, "--model", str, "network", "ntrf is its linearization", choices=("network", "ntrf")
    )
    steps = parser.add_mutually_exclusive_group()
    option(steps, "--steps", POSITIVE, [3.0], "step sizes, as η·m")
    rules = ("theorem", "corollary")
    option(
        steps, "--step-rule", str, None, "the step of Theorem 3.3 or Corollary 3.10", choices=rules
    )
    option(parser, "--kappa", POSITIVE, 1.0, "multiplies the step")
    option(parser, "--radius", POSITIVE, 8.0, "Theorem 3.3's radius", metavar="R")
    option(
        parser, "--delta", ranged(float, 0, 1, strict=True), 0.05, "chance that the guarantee fails"
    )


def _tasks(args: argparse.Namespace) -> tuple["Task", "Task"]:
    """Return the training rows, and the test split or else a random fifth to hold out."""
    from ntrf_jax.data.sources import has_test_split
    from ntrf_jax.data.tasks import labelled_task, select, split_off, two_classes, with_labels

    data = with_labels(options.load_data(args))
    classes = two_classes(data, args.classes)
    data = data.take(select(data, classes, args.subsample, args.seed))
    if has_test_split(args.data):
        rest = options.load_data(args, "test")
    else:
        data, rest = split_off(data, _HELD_OUT_SHARE, args.seed, grouped=args.groups is not False)
    task = labelled_task(data, classes, args.preprocessing)
    return task, labelled_task(
        rest.take(select(rest, classes)), classes, args.preprocessing, task.scaling
    )


def run(args: argparse.Namespace, folder: "ResultFolder") -> None:
    """Run the command."""
    from ntrf_jax.cli.ahead import is_light, loading_plots, started
    from ntrf_jax.cli.terminal import progress_bar, say, show_preparation
    from ntrf_jax.experiments.training import rule_step, theorem_terms, training_study
    from ntrf_jax.models.network import weight_count
    from ntrf_jax.plots.caption import data_caption

    task, held_out = _tasks(args)
    data = task.describe()
    folder.begin(data)
    title = f"{data_caption(data)}, {args.model}, width {args.width}, depth {args.depth}"
    say(title)
    show_preparation(data)
    weights = weight_count(task.x.shape[1], args.width, args.depth)
    work = len(task.x) * args.seeds * (len(args.steps) * weights + len(task.x) * args.depth)
    with loading_plots(), compiling_quickly(work <= _MOST_SMALL_WORK), progress_bar() as progress:
        shared = {"width": args.width, "depth": args.depth, "seeds": options.seeds(args)}
        shared |= {"delta": args.delta}

        def study() -> dict[str, Any]:
            steps = args.steps
            if rule := args.step_rule:
                steps = [
                    rule_step(task, rule, depth=args.depth, radius=args.radius, progress=progress)
                ]
            return training_study(
                task,
                held_out,
                steps=[args.kappa * step for step in steps],
                steps_fitted=rule == "corollary",
                model=args.model,
                independent_rows=args.groups is False,
                progress=progress,
                **shared,
            )

        def theorem(progress: Any) -> dict[str, Any]:
            return theorem_terms(task, radius=args.radius, progress=progress, **shared)

        is_early = "theorem" not in folder.record["results"]
        is_early &= is_light(task.x.shape, args.width, args.depth)
        with (started if is_early else contextlib.nullcontext)(theorem) as finished:
            training = folder.part("training", study)
            terms = folder.part("theorem", lambda: finished(progress))
    from ntrf_jax.plots.training import plot_training

    folder.finish("train", plot_training(title, training, terms))
    _show(training, terms, options.seeds(args))


def _show(study: dict[str, Any], terms: dict[str, Any], seeds: range) -> None:
    from ntrf_jax.cli.terminal import say, show_table, with_spread
    from ntrf_jax.experiments.training import ERRORS

    def cells(key: str) -> list[str]:
        if study[key] is None:
            return ["withheld"] * len(study["steps"])
        return [with_spread(values, ".2%") for values in study[key]]

    show_table(
        f"Error, mean ± sd over {len(seeds)} seeds ({study['held_out_n']:,} examples held out)",
        ["", *(f"η·m = {step:.3g}" for step in study["steps"])],
        ([name, *cells(key)] for key, name in ERRORS.items()),
    )
    for step, stops in zip(study["steps"], study["diverged_at"], strict=True):
        for seed, stop in zip(seeds, stops, strict=True):
            if stop >= 0:
                say(f"η·m = {step:.3g}, seed {seed} diverged at step {stop}: error 100%.")
    say(f"\n{study['statement']}")
    others = (f"{terms[key]:.3g}" for key in ("radius_term", "confidence_term"))
    show_table(
        f"Theorem 3.3's terms at R = {terms['radius']:g} (constants unspecified: no guarantee)",
        ["least (4/n) × total loss", "LR/√n", "√(log(1/δ)/n)"],
        [[with_spread(terms["upper"], ".3g"), *others]],
    )
