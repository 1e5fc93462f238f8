"""Show how the error falls with more rows, and bound it."""

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING, Any

from ntrf_jax.cli import options
from ntrf_jax.cli.options import option, ranged

if TYPE_CHECKING:
    from ntrf_jax.cli.results import ResultFolder
    from ntrf_jax.data.dataset import Dataset

FILES = ("curve.png", "curve.pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    options.add_report(parser, "curve")
    text = "a file of test rows, read like the data (default: MNIST's own for mnist, else none)"
    option(parser, "--test", str, None, text, metavar="FILE")
    text = "whether the labels are classes or measurements"
    option(parser, "--targets", str, "auto", text, choices=("auto", "classes", "real"))
    option(parser, "--delta", ranged(float, 0, 1, strict=True), 0.05, "each bound's chance to fail")
    text = "the most that rounding may change a prediction, as a share of the labels' spread"
    option(parser, "--tolerance", options.POSITIVE, 1e-3, text)


def run(args: argparse.Namespace, folder: "ResultFolder | None") -> None:
    """Run the command."""
    from ntrf_jax.cli.results import plain
    from ntrf_jax.data.preparation import DESCRIPTIONS
    from ntrf_jax.data.tasks import describe_dataset

    dataset, test = _datasets(args)
    data = plain(describe_dataset(dataset))
    if test is not None:
        data["test"] = plain(describe_dataset(test))
        data["sha256"] += data["test"]["sha256"]
    findings = partial(_findings, args, dataset, test)
    if folder is not None:
        folder.begin(data)
    record = plain(findings()) if folder is None else folder.part("curve", findings)
    data |= {"classes": record["classes"], "preprocessing": DESCRIPTIONS[record["preprocessing"]]}
    data["notes"] += record["notes"]
    if folder is not None:
        from ntrf_jax.plots.curve import plot_curve

        folder.record["data"] = data | folder.record["data"]
        folder.finish("curve", plot_curve(data, record))
    if args.json:
        print(json.dumps({"data": data, **record}, allow_nan=False))
    else:
        _show(data, record, args.delta)


def _datasets(args: argparse.Namespace) -> "tuple[Dataset, Dataset | None]":
    from ntrf_jax.data.sources import has_test_split
    from ntrf_jax.data.tasks import find_classes, select, with_labels

    dataset, test = with_labels(options.load_data(args)), None
    classes = args.classes and find_classes(dataset, args.classes)
    if args.test:
        test = options.load_data(
            argparse.Namespace(**vars(args) | {"data": args.test}), like=dataset
        )
    elif has_test_split(args.data):
        test = options.load_data(args, "test")
    if test is not None:
        test = with_labels(test)
        test = test.take(select(test, classes))
    return dataset.take(select(dataset, classes, args.subsample, args.seed)), test


def _findings(
    args: argparse.Namespace, dataset: "Dataset", test: "Dataset | None"
) -> dict[str, Any]:
    from ntrf_jax.checks import rows_numbered
    from ntrf_jax.cli.terminal import progress_bar
    from ntrf_jax.learning.curve import learning_curve
    from ntrf_jax.learning.targets import with_decimal_points

    def examples(data: "Dataset") -> tuple[Any, Any]:
        return data.features(), with_decimal_points(data.labels, args.decimal)

    x, y = examples(dataset)
    with progress_bar() as progress, rows_numbered(dataset.rows):
        curve = learning_curve(
            x,
            y,
            test=None if test is None else examples(test),
            targets=args.targets,
            delta=args.delta,
            tolerance=args.tolerance,
            progress=progress,
            **options.fit_settings(args, dataset),
        )
    bounds = {"guarantee": curve.guarantee, "hold_out": curve.hold_out}
    record = curve._asdict() | {key: b and b._asdict() for key, b in bounds.items()}
    return record | {"order": dataset.rows[curve.order]}


def _show(data: dict[str, Any], record: dict[str, Any], delta: float) -> None:
    import math

    from ntrf_jax.bounds.online import UNCHECKED
    from ntrf_jax.cli.terminal import say, show_preparation, show_table
    from ntrf_jax.plots.caption import data_caption

    say(f"{data_caption(data)}, ridge {record['ridge']:g}")
    show_preparation(data)
    n, tested, sure = data["n"], record["test_errors"], f"{100 * (1 - delta):.10g}%"
    title, style = ("Error", ".2%") if record["classes"] else ("Mean squared error", ".4g")

    def row(size: float, error: float, lower: float, upper: float) -> list[str]:
        cells = [f"{size:,.0f}", f"{error:{style}}", f"{lower:{style}} to {upper:{style}}"]
        return [*cells, f"{tested[round(size) - 1]:{style}}"] if tested else cells

    def at_most(bound: float) -> str:
        return f"at most {math.ceil(1e4 * bound) / 1e4:.2%}"  # rounding down would overstate it

    header = ["rows", "on the next rows", f"{sure} band", *["on the test rows"] * bool(tested)]
    columns = (record[key] for key in ("sizes", "errors", "lower", "upper"))
    show_table(f"{title} against the number of training rows", header, map(row, *columns))
    if tested:
        test_count = data["test"]["n"] - record.get("shared_test_rows", 0)
        say(f"\n{title} on the {test_count:,} test rows with all {n:,}: {tested[-1]:{style}}")
    if record["doubling"]:
        factor, least, most = record["doubling"]
        verdict = "More rows have helped" if most < 1 else "It is not clear that more rows help"
        say(
            f"\n{verdict}: each of the last two doublings multiplied the error by {factor:.2f} "
            f"({least:.2f} to {most:.2f})."
        )
    if not (guarantee := record["guarantee"]):
        return say("\nMeasurements get no guarantee.")
    held, count = record["hold_out"], record.get("group_count", n)
    units = "rows" if count == n else "groups"
    others = f"{held.get('group_count', held['rows']):,} other {units}"
    say(
        f"\nIf the {units} are drawn independently, each of these holds with probability {sure}:\n"
        f"  Fitted to a random number of {units}, from {count // 2:,} to {count - 1:,}, the "
        f"expected error is {at_most(guarantee['bound'])}.\n"
        f"  Fitted to {held['size']:,} rows, the error is {at_most(held['bound'])} "
        f"({held['error']:.2%} on {others}).\n{UNCHECKED}"
    )
