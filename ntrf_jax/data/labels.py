"""From labels as people write them to classes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ntrf_jax.checks import name_some
from ntrf_jax.data.spelling import MISSING, read_numbers, word_key

MAX_CLASSES = 2000
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x3000: 0x20}


class Labels(NamedTuple):
    """The sorted classes, each row's index among them (-1: unlabelled), and what was merged."""

    classes: np.ndarray
    indices: np.ndarray
    notes: tuple[str, ...]

    def values(self) -> np.ndarray:
        """Return each row's class, and None for an unlabelled row."""
        if (self.indices >= 0).all():
            return self.classes[self.indices]
        return np.array([*self.classes.tolist(), None], object)[self.indices]


def read_labels(labels: Any, keep: Sequence[str] = (), counts: np.ndarray | None = None) -> Labels:
    """Find the gaps, and give each word its commonest spelling. Those in `keep` stay as written.

    `counts` says for how many rows each label stands.
    """
    # As objects, so that a list's None or NaN does not turn into text.
    values = np.array(labels, object) if isinstance(labels, list | tuple) else np.asarray(labels)
    if values.ndim != 1:
        raise ValueError(f"The labels must have shape (rows,); got {values.shape}.")
    if values.dtype.kind == "S":
        values = np.char.decode(values)
    codes, distinct = pd.factorize(values)
    is_text = np.array([isinstance(value, str) for value in distinct.tolist()], bool)
    gaps = np.array([is_gap(value, keep) for value in distinct.tolist()], bool)
    names, notes = distinct[~gaps], ()
    if is_text[~gaps].any():
        totals = np.bincount(codes + 1, counts, len(distinct) + 1)[1:][~gaps]
        names, notes = _commonest_spellings([str(name) for name in names], totals, keep)
    elif names.dtype == object:
        names = np.array(names.tolist())
    classes, places = np.unique(names, return_inverse=True)
    index_of = np.full(len(distinct) + 1, -1)
    index_of[:-1][~gaps] = places
    return Labels(classes, index_of[codes], notes)


def is_gap(value: Any, keep: Sequence[str] = ()) -> bool:
    """Whether the value is text that stands for a missing label."""
    return isinstance(value, str) and value.strip().casefold() in MISSING and value not in keep


def _get_label_key(text: str) -> str:
    """Return `word_key`, which also ignores full-width forms and a final full stop."""
    word = text.translate(_FULL_WIDTH).strip()
    return word_key(word[:-1] if re.fullmatch(r".*[^\W\d]\.", word) else word)


def _get_letters(text: str) -> str:
    """Return the text without spaces, accents and punctuation. Signs and numbers stay whole."""
    decomposed = unicodedata.normalize("NFKD", text)
    return (
        re.sub(r"[\s_'\"!?()\u0300-\u036f\u200b-\u200d]|(?<=\D)[-.,;:](?=\w\w|$)", "", decomposed)
        if len(text) > 2
        else text
    )


def _commonest_spellings(
    texts: list[str], counts: np.ndarray, keep: Sequence[str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    keys = [(text,) if text in keep else _get_label_key(text) for text in texts]
    usual: dict[Any, str] = {}
    for i in np.lexsort((np.array(texts), -counts)):
        usual.setdefault(keys[i], texts[i])
    names, notes = [usual[key] for key in keys], []
    if merged := [f"{a!r} as {b!r}" for a, b in zip(texts, names, strict=True) if a != b]:
        notes.append(f"labels read {name_some(merged)}")
    folded = pd.Series(sorted(set(names)))
    for difference, keys in (
        ("letter case", folded.str.casefold()),
        ("spaces, punctuation or accents", folded.map(_get_letters)),
    ):
        if alike := folded[keys.duplicated(keep=False)].tolist():
            notes.append(f"labels that differ only in {difference} kept apart: {name_some(alike)}")
    return np.array(names), tuple(notes)


def spelled_as(labels: Any, classes: np.ndarray) -> Any:
    """Return labels with each other spelling of a class replaced by that class."""
    known = {_get_label_key(name): name for name in classes.tolist() if isinstance(name, str)}
    if not known:
        return labels
    exact, texts = set(classes.tolist()), map(str, np.ravel(labels).tolist())
    return [text if text in exact else known.get(_get_label_key(text), text) for text in texts]


def check_classes(labels: Labels) -> None:
    """Require two or more classes, and refuse measurements and names."""
    classes, sizes = labels.classes, np.bincount(labels.indices[labels.indices >= 0])
    n, count = sizes.sum(), len(classes)
    if count < 2:
        found = f"every label is {classes[0]}" if count else "no row has a label"
        raise ValueError(f"Need at least two classes, but {found}.")
    if count > MAX_CLASSES or (n > 20 and count > n / 2):
        raise ValueError(
            f"{count:,} different labels in {n:,} rows do not look like classes (at most "
            f"{MAX_CLASSES:,}, and half the rows). Is this the right column? --label picks another."
        )
    numbers = read_numbers([str(name).replace(",", ".") for name in classes], ".")
    if count > 20 and np.isfinite(numbers).all():
        # Numbered classes start at 0 or 1 and leave few out, and other codes are seldom rare.
        is_numbering = np.ptp(numbers) <= 1.2 * count and 0 <= numbers.min() <= 1
        scattered = not is_numbering and np.mean(sizes <= 2) >= 0.1
        if scattered or ((numbers % 1).any() and sizes.min() < 0.2 * sizes.mean() + 1):
            raise ValueError(
                f"The labels are {count:,} different numbers from {numbers.min():g} to "
                f"{numbers.max():g}: measurements, not classes. Is this the right column? --label "
                "picks another. Bin them, use NTKRegressor, or if they are codes, add a letter."
            )
