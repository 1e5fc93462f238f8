"""Measure how learnable a data set's labels are, and find the ones that are probably wrong."""

import argparse
import contextlib
import json
from functools import partial
from typing import TYPE_CHECKING, Any

from ntrf_jax.cli import options
from ntrf_jax.cli.options import option, ranged
from ntrf_jax.cli.startup import compiling_quickly

if TYPE_CHECKING:
    import numpy as np

    from ntrf_jax.cli.results import ResultFolder
    from ntrf_jax.data.dataset import Dataset

FILES = ("audit.png", "audit.pdf", "audit.csv")
_MOST_SMALL_ROWS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    options.add_report(parser, "audit")
    text = "the suspicion that makes a suspect (default: a label more likely wrong than right)"
    option(parser, "--cutoff", ranged(float, -2, 2), None, text)
    routes = ("auto", "dense", "cached", "matrix_free")
    option(parser, "--route", str, "auto", "how much of the kernel to store", choices=routes)


def run(args: argparse.Namespace, folder: "ResultFolder | None") -> None:
    """Run the command."""
    from ntrf_jax.cli.audit_report import ranking_csv, show_audit
    from ntrf_jax.cli.results import plain
    from ntrf_jax.data.preparation import DESCRIPTIONS
    from ntrf_jax.data.tasks import describe_dataset, find_classes, select, with_labels

    whole = options.load_data(args)
    labelled = with_labels(whole)
    classes = args.classes and find_classes(labelled, args.classes)
    chosen = select(labelled, classes, args.subsample, args.seed)
    dataset, indices = labelled.take(chosen), select(whole, None)[chosen]
    data = plain(describe_dataset(dataset))
    findings = partial(_findings, args, whole, dataset, indices)
    if folder is not None:
        folder.begin(data)
    record = plain(findings()) if folder is None else folder.part("audit", findings)
    data["notes"] += record.get("notes", [])
    data["preprocessing"] = DESCRIPTIONS[record["preprocessing"]]
    if folder is not None:
        from ntrf_jax.plots.audit import plot_audit

        folder.record["data"] = data | folder.record["data"]
        # The byte-order mark makes spreadsheets read the file as UTF-8.
        folder.write("audit.csv", ranking_csv(record, whole.row_names).encode("utf-8-sig"))
        folder.finish("audit", plot_audit(data, record, whole.x if whole.is_images else None))
    if args.json:
        summary = {key: value for key, value in record.items() if key != "ranking"}
        print(json.dumps({"data": data, **summary}, allow_nan=False))
    else:
        show_audit(data, record, whole.row_names)


def _findings(
    args: argparse.Namespace, whole: "Dataset", dataset: "Dataset", indices: "np.ndarray"
) -> dict[str, Any]:
    """Run the audit, and name its rows by their place in the whole source."""
    from ntrf_jax.checks import rows_numbered
    from ntrf_jax.cli.ahead import loading_plots
    from ntrf_jax.cli.terminal import progress_bar
    from ntrf_jax.learning.audit import audit

    plots = loading_plots() if args.out else contextlib.nullcontext()
    quickly = compiling_quickly(len(dataset.labels) <= _MOST_SMALL_ROWS)
    with plots, quickly, progress_bar() as progress, rows_numbered(dataset.rows):
        found = audit(
            dataset.features(),
            dataset.labels,
            cutoff=args.cutoff,
            route=args.route,
            progress=progress,
            **options.fit_settings(args, dataset),
        )
    record, order = found._asdict(), found.ranking
    by_row = {key: record.pop(key)[order] for key in ("suggested", "suspicion", "probability")}
    return record | {
        "cutoff": args.cutoff,
        "suspects": indices[found.suspects],
        "suspect_probabilities": found.probability[found.suspects],
        "duplicates": [indices[group] for group in found.duplicates],
        "conflicts": [indices[group] for group in found.conflicts],
        "unlabelled": (~whole.labelled).nonzero()[0],
        "ranking": {
            "index": indices[order],
            "row": dataset.rows[order],
            "label": dataset.labels[order],
            **by_row,
        },
    }
