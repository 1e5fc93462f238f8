"""Options that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ntrf_jax.data.dataset import Dataset
    from ntrf_jax.data.tasks import Task


def ranged(
    kind: type, low: float, high: float = math.inf, *, strict: bool = False
) -> Callable[[str], Any]:
    """Return an argparse type for finite numbers in a range, without its ends if `strict`."""

    def number(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and value != math.inf) or (strict and value in (low, high)):
            lower, upper = ("above", "below") if strict else ("at least", "at most")
            limits = f"{lower} {low}" + (f" and {upper} {high}" if high < math.inf else "")
            raise argparse.ArgumentTypeError(f"must be {limits}; got {text}")
        return value

    number.__name__ = "integer" if kind is int else "number"  # argparse quotes it
    return number


COUNT = ranged(int, 1)
POSITIVE = ranged(float, 0, strict=True)


def option(parser: Any, flag: str, kind: Any, default: Any, text: str, **settings: Any) -> None:
    """Add an option whose help shows its default. A list as default allows several values."""
    if isinstance(default, list):
        settings["nargs"] = "+"
        text += f" (default: {' '.join(f'{value:g}' for value in default)})"
    elif default is not None:
        text += f" (default: {default})"
    metavar = None if "choices" in settings else "N" if kind is COUNT else "X"
    parser.add_argument(
        flag, **{"type": kind, "default": default, "help": text, "metavar": metavar, **settings}
    )


def add_common(
    parser: argparse.ArgumentParser,
    command: str,
    *,
    at_most: int | None = None,
    binary: bool = True,
) -> None:
    """Add the options for the data, the depth, the seed and the output folder."""
    data = parser.add_argument_group("data")
    text = "mnist-5k (the default), mnist, fashion-mnist, tfds:NAME, or a file: a table or .npz"
    option(data, "--data", str, None, text, metavar="SOURCE")
    option(
        data,
        "--data-dir",
        Path,
        None,
        "folder with the original files, such as MNIST's four",
        metavar="DIR",
    )
    if binary:
        text = "the classes for +1 and -1 (default: 3 8 for both MNISTs, else the only two)"
        option(data, "--classes", str, None, text, nargs=2, metavar=("A", "B"))
    else:
        option(
            data, "--classes", str, None, "classes to keep (default: all)", nargs="+", metavar="A"
        )
    usual = f"up to {at_most}" if at_most else "all"
    option(
        data,
        "--subsample",
        COUNT,
        None,
        f"use this many examples, drawn with the seed (default: {usual})",
    )
    text = "auto is robust for tables and, as a rule, unit for images"
    methods = ("auto", "robust", "range", "unit")
    option(data, "--preprocessing", str, "auto", text, choices=methods)
    _add_table_options(parser.add_argument_group("tables"))
    output = parser.add_argument_group("output")
    option(
        output,
        "--out",
        Path,
        None,
        f"folder for the results (default: ntrf-{command})",
        metavar="DIR",
    )
    output.add_argument("--overwrite", action="store_true", help="replace results in that folder")
    option(parser, "--depth", ranged(int, 2), 5, "number of weight matrices", metavar="L")
    option(parser, "--seed", ranged(int, 0, 2**31), 0, "the first random seed", metavar="S")


def add_report(parser: argparse.ArgumentParser, command: str) -> None:
    """Add the options of a command that fits a file's labels, and may report in JSON alone."""
    parser.add_argument("file", nargs="?", metavar="FILE", help="the data, in place of --data")
    add_common(parser, f"{command}-NAME", binary=False)
    text = "a share of the kernel's diagonal, or auto (the default): by leave-one-out error"
    option(parser, "--ridge", number_or_auto, None, text)
    text = "print one JSON object, and write files only if --out is given"
    parser.add_argument("--json", action="store_true", help=text)


def number_or_auto(text: str) -> float | None:
    """Parse a ridge. argparse quotes this function's name."""
    return None if text.lower() == "auto" else ranged(float, 0)(text)


def settle_report(args: argparse.Namespace) -> bool:
    """Fill in such a command's data and folder, and return whether files are to be written."""
    if args.file and args.data:
        raise ValueError("Give either FILE or --data, not both.")
    args.data = args.file or args.data
    if args.json and args.out is None:
        return False
    name = Path(args.data or "mnist-5k").name.replace(":", "-").removesuffix(".gz")
    args.out = args.out or Path(f"ntrf-{args.command}-{Path(name).stem}")
    return True


def fit_settings(args: argparse.Namespace, dataset: "Dataset") -> dict[str, Any]:
    """Return the arguments that `audit` and `learning_curve` share."""
    return {
        "depth": args.depth,
        "preprocessing": args.preprocessing,
        "ridge": "auto" if args.ridge is None else args.ridge,
        # The reader has already left out what it should, and read the labels.
        "keep_columns": dataset.feature_columns if args.preprocessing != "unit" else (),
        "categorical": args.categorical,
        # A detected column is left for the function to detect, which then also looks for copies.
        "groups": dataset.group_column if args.groups else args.groups,
        "keep_labels": sorted(set(dataset.labels.tolist())),
        "seed": args.seed,
    }


def _add_table_options(group: Any) -> None:
    text = "the labels' column (default: label, class or target, else the last)"
    option(group, "--label", str, None, text, metavar="COLUMN")
    option(
        group,
        "--drop",
        str,
        None,
        "columns to leave out",
        nargs="+",
        action="extend",
        metavar="COLUMN",
    )
    option(
        group,
        "--delimiter",
        str,
        None,
        "one character, tab or space (default: sniffed)",
        metavar="CHAR",
    )
    option(group, "--decimal", str, None, "the decimal mark: a dot or a comma", metavar="MARK")
    option(group, "--encoding", str, None, "such as cp1252 (default: UTF-8)", metavar="NAME")
    option(group, "--skip", ranged(int, 0), 0, "rows to pass over at the top", metavar="N")
    option(
        group, "--sheet", str, None, "a workbook's sheet, if several hold tables", metavar="NAME"
    )
    for flag, name, text in (
        ("--keep-column", "COLUMN", "use it even though it seems to count or name the rows"),
        ("--keep-label", "LABEL", "take it as written, such as a real class called NA"),
    ):
        option(group, flag, str, None, text, action="append", metavar=name)
    text = "columns whose numbers are codes (default: detected; name none to turn that off)"
    option(group, "--categorical", str, None, text, nargs="*", metavar="COLUMN")
    units = group.add_mutually_exclusive_group()
    text = "the column of the independent unit, such as a patient (default: detected)"
    option(units, "--groups", str, None, text, metavar="COLUMN")
    text = "take all rows as independent, even copies and those with one identifier"
    units.add_argument("--no-groups", dest="groups", action="store_const", const=False, help=text)
    text = "whether the first row names the columns"
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help=text)


def seeds(args: argparse.Namespace) -> range:
    """Return the seeds of the runs."""
    return range(args.seed, args.seed + args.seeds)


def load_data(
    args: argparse.Namespace, split: str = "train", like: "Dataset | None" = None
) -> "Dataset":
    """Load the data set that the options name, with the columns of `like` if it is given."""
    from ntrf_jax.data.sources import load_dataset

    names = ("data_dir", "label", "delimiter", "decimal", "encoding", "skip", "header", "sheet")
    reading = {name: getattr(args, name) for name in names}
    lists = {"drop": args.drop, "keep_columns": args.keep_column, "keep_labels": args.keep_label}
    lists["categorical"] = args.categorical
    if like is None:
        reading |= {name: values or () for name, values in lists.items()} | {"groups": args.groups}
    else:
        reading["keep_labels"] = args.keep_label or ()
    return load_dataset(args.data or "mnist-5k", split=split, like=like, **reading)


def load_task(args: argparse.Namespace, *, at_most: int | None = None) -> "Task":
    """Load the binary task that the options name. `at_most` stands in for a missing --subsample."""
    from ntrf_jax.cli.terminal import say
    from ntrf_jax.data.tasks import binary_task, select, two_classes

    data, subsample = load_data(args), args.subsample
    available = len(select(data, two_classes(data, args.classes)))
    if subsample is None and at_most and available > at_most:
        subsample = at_most
        say(f"Using {at_most:,} of {available:,} examples; --subsample changes that.")
    return binary_task(
        data, args.classes, subsample=subsample, seed=args.seed, preprocessing=args.preprocessing
    )
