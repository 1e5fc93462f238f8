"""Find the column that says which patient, speaker or user a row belongs to."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from ntrf_jax.data.spelling import MISSING, word_key

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#")
_PERSON = re.compile(
    "patient|subject|subj|participant|person|speaker|user|customer|client|respondent|student|"
    "author|writer|donor|individual|member|employee|household|animal|mouse"
)
_ID_WORD = re.compile("id|uid|uuid|guid|identifier|mrn|pid|usubjid|subjid|ptid")
# These mark an identifier only after a person.
_NUMBER_WORD = re.compile("no|nr|nbr|num|number|code|key|name|#")
# An identifier of one of these is the code of a category.
_ATTRIBUTE = re.compile(
    "category|class|type|status|kind|level|gender|sex|race|ethnicity|colou?r|country|state|region|"
    "city|language|source|disposition|department|brand|genre|hour|day|week|month|year"
)
_MIN_PERSON_COUNT, _MIN_UNIT_COUNT = 4, 10


def find_identifier(table: pd.DataFrame, keep: Collection[str]) -> int | None:
    """Return the index of the recurring column that evidently names a unit, if there is one.

    Of several, a person's identifier comes first, and then the one with the fewest values.
    Columns named in `keep` are not considered.
    """
    candidates = []
    for index, name in enumerate(map(str, table.columns.tolist())):
        is_person, min_count = _classify_name(name)
        if min_count and name not in keep and _holds_codes(cells := table.iloc[:, index]):
            codes = encode_identifiers(cells)
            if min_count <= codes.max() + 1 < len(codes):
                candidates.append((not is_person, codes.max(), index))
    return min(candidates)[2] if candidates else None


def _classify_name(name: str) -> tuple[bool, int]:
    """Return whether `name` refers to a person, and how many values it needs; 0 for no unit."""
    words = [word.lower() for word in _WORD.findall(name)]
    if len(words) == 1 and _PERSON.fullmatch(stem := re.sub("(id|name)$", "", words[0])):
        words = [stem, "id"] if stem != words[0] else words
    if not words or any(map(_ATTRIBUTE.fullmatch, words)):
        return False, 0
    has_id_word = bool(_ID_WORD.fullmatch(words[-1])) or words[0] == "id"
    if any(map(_PERSON.fullmatch, words)) and has_id_word:
        return True, _MIN_PERSON_COUNT
    if _PERSON.fullmatch(words[0]) and all(map(_NUMBER_WORD.fullmatch, words[1:])):
        return True, _MIN_UNIT_COUNT if words == ["subject"] else _MIN_PERSON_COUNT
    return False, _MIN_UNIT_COUNT * has_id_word


def _holds_codes(cells: pd.Series) -> bool:
    """Fractions are measurements, whatever the column is called."""
    return cells.dtype.kind != "f" or not (cells.dropna() % 1).any()


def encode_identifiers(values: Any) -> np.ndarray:
    """Number the distinct identifiers from 0. Each missing one gets a number of its own."""
    codes, distinct = pd.factorize(np.asarray(values, object))
    keys = np.array([*map(_normalize_identifier, distinct.tolist()), None], object)
    codes = pd.factorize(keys)[0][codes]
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def _normalize_identifier(value: Any) -> str | None:
    """The same for 7, 7.0 and "007", which two files may hold for one unit. None if missing."""
    text = word_key(str(value)).removesuffix(".0")
    return None if text.casefold() in MISSING else text.lstrip("0") if text.isdigit() else text
