"""The audit's terminal summary and its CSV file."""

import csv
import io
import re
from typing import Any

import numpy as np

from ntrf_jax.checks import name_rows
from ntrf_jax.cli.terminal import say, show_preparation, show_table
from ntrf_jax.plots.caption import data_caption

_SHOWN = 15
_SCORES = ("probability", "suspicion")
# What a spreadsheet could take for a formula, a number, a date or a truth value.
_NOT_PLAIN = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
)


def as_text(label: Any) -> Any:
    """Put an apostrophe before a text label that a spreadsheet would not leave alone."""
    return f"'{label}" if isinstance(label, str) and _NOT_PLAIN.match(label) else label


def _ranked(record: dict[str, Any], names: np.ndarray | None) -> list[dict[str, Any]]:
    """Return each row's values. Results of the first release have no probabilities."""
    columns = {"probability": [None] * record["n"]} | record["ranking"]
    if names is not None:
        columns["name"] = [_name(name) for name in names[columns["index"]].tolist()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _name(name: Any) -> int | str:
    if isinstance(name, int | float) and abs(name) < 1e15 and name % 1 == 0:
        return int(name)
    return "" if name is None or str(name) == "nan" else str(name)


def ranking_csv(record: dict[str, Any], names: np.ndarray | None) -> str:
    """Return every labelled row, most suspect first."""
    ranked, text = _ranked(record, names), io.StringIO()
    row_of = {row["index"]: row["row"] for row in ranked}
    original = {index: row_of[group[0]] for group in record["duplicates"] for index in group[1:]}
    header = ["rank", "row", "index", "label", "suggested", "suspicion", "suspect"]
    header += ["duplicate_of_row", "probability", *["name"] * (names is not None)]
    # Quoting also protects labels where the spreadsheet splits cells at semicolons.
    writer = csv.DictWriter(text, header, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for rank, row in enumerate(ranked, 1):
        cells = {key: round(v, 3) if key in _SCORES and v else as_text(v) for key, v in row.items()}
        suspect = "yes" if rank <= len(record["suspects"]) else "no"
        duplicate = original.get(row["index"], "")
        writer.writerow(cells | {"rank": rank, "suspect": suspect, "duplicate_of_row": duplicate})
    return text.getvalue()


def _number(value: Any) -> str:
    return "not available" if value is None else f"{float(value):.3f}"


def show_audit(data: dict[str, Any], record: dict[str, Any], names: np.ndarray | None) -> None:
    """Print the summary."""
    ranked = _ranked(record, names)
    say(data_caption(data))
    show_preparation(data)
    say(
        f"\nComplexity {_number(record['complexity'])}, against "
        f"{_number(record['shuffled_complexity'])} for shuffled labels (lower is easier to learn)."
    )
    if record["conflicts"]:
        say(f"Without the conflicts below it would be {_number(record['distinct_complexity'])}.")
    tried = record["ridge_rows"]
    how = f"chosen by leave-one-out error on {tried:,} rows" if tried else "as given"
    say(
        f"Leave-one-out error {record['leave_one_out_error']:.1%}, "
        f"with ridge {record['ridge']:g} ({how})."
    )
    if record["approximate"]:
        where = (
            "In folds of groups"
            if record["route"] == "dense"
            else f"On the {record['route']} route"
        )
        say(f"{where}, leave-one-out values and the ranking are approximate.")
    _show_classes(record)
    row_of = {row["index"]: row["row"] for row in ranked}
    for key, name in (
        ("duplicates", "duplicates"),
        ("conflicts", "duplicates whose labels conflict"),
    ):
        if groups := record[key]:
            shown = "; ".join(name_rows([row_of[i] for i in group], 4) for group in groups[:5])
            say(f"\nGroups of {name}: {len(groups):,} ({shown}{'; …' * (len(groups) > 5)}).")
    _show_suspects(record, ranked)


def _show_suspects(record: dict[str, Any], ranked: list[dict[str, Any]]) -> None:
    count, cutoff, caution = len(record["suspects"]), record["cutoff"], record.get("caution")
    rule = "more likely wrong than right" if cutoff is None else f"above a suspicion of {cutoff:g}"
    if caution:
        say(f"\n{caution}")
    if not count:
        if cutoff is not None or ranked[0]["probability"] is not None:
            say(f"\nNo row {'that can be judged ' * bool(caution)}is {rule}.")
        return
    keys = [
        k for k in ("row", "name", "label", "suggested", *_SCORES) if ranked[0].get(k) is not None
    ]
    show_table(
        f"Suspects: {count:,} {rule}" + f", the first {_SHOWN}" * (count > _SHOWN),
        keys,
        (
            [f"{row[k]:.2f}" if k in _SCORES else row[k] for k in keys]
            for row in ranked[: min(count, _SHOWN)]
        ),
    )


def _show_classes(record: dict[str, Any]) -> None:
    classes, confusion = record["classes"], np.array(record["confusion"])
    mistakes = confusion - np.diag(np.diag(confusion))
    rows = zip(classes, confusion.sum(axis=1), mistakes, record["class_complexity"], strict=True)
    show_table(
        "By class",
        ["class", "rows", "complexity", "leave-one-out error", "most taken for"],
        (
            [
                name,
                size,
                _number(value),
                f"{wrong.sum() / size:.1%}",
                classes[wrong.argmax()] if wrong.any() else "",
            ]
            for name, size, wrong, value in rows
        ),
    )
