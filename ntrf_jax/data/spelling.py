"""How people write the same thing in different ways: gaps, words, numbers and dates."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

# In any letter case. "none" is not among them, since it is often a real category.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"})
# These are gaps only among numbers.
NO_NUMBER = MISSING | {"none", "-", "--", "–", "—", ".", "#div/0!", "#value!", "#num!", "#null!"}

_GROUPED = {mark: rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?" for mark in ".,"}
_NUMBER = re.compile("|".join([r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", *_GROUPED.values()]))
# A currency sign or a percent sign, or a space or apostrophe between thousands.
_ORNAMENTS = re.compile(r"\s*[$€£¥%]\s*|(?<=\d)[\s'’](?=\d{3}(?!\d))")
_WITH_UNIT = re.compile(r"([+−-]?[\d.,]*\d)[ \xa0]?((?:[^\W\d_]|°)(?:[^\W\d_]|[/²³]){0,7})")
_DATE = re.compile(r"(?=.*\d{2})(\d{1,4}|[A-Za-z]{3,9})[-/. ]+\w{1,9}[-/., ]+\d{1,4}([T ]\d.*)?")
_EPOCH, DAY = pd.Timestamp(0, tz="UTC"), pd.Timedelta(days=1)


def word_key(text: str) -> str:
    """Return what all spellings of a word share. Case counts in codes as short as a, A or Aa."""
    word = unicodedata.normalize("NFC", text.strip())
    return word.casefold() if len(word) > 2 else word


def _bare(text: str) -> str:
    """Return a number without ornaments, and with an accountant's (5) or 5- as -5."""
    text = _ORNAMENTS.sub("", text).replace("−", "-").strip()
    if text[:1] + text[-1:] == "()" and "," not in text[-3:]:  # (1,2) is a pair
        return f"-{text[1:-1]}"
    return f"-{text[:-1]}" if text.endswith("-") else text


def is_number(text: str) -> bool:
    """Whether the text is a number under either decimal mark."""
    return _NUMBER.fullmatch(_bare(text)) is not None


def shared_unit(texts: Sequence[str]) -> str:
    """Return the unit that follows a number in every text, as in 5 kg, or else nothing."""
    units = (match[2] if match else "" for match in map(_WITH_UNIT.fullmatch, texts))
    first = next(units, "")
    return first if first and all(unit == first for unit in units) else ""


def without_unit(texts: Sequence[str], unit: str) -> list[str]:
    """Return the texts less that ending."""
    return [text.removesuffix(unit) for text in texts]


def decimal_mark(texts: Sequence[str], *, dotted: bool = False) -> str | None:
    """Return the mark that the numbers with commas prove, if any. `dotted`: others have dots."""
    commas = [_bare(text) for text in texts if "," in text and is_number(text)]
    last_marks = {max(".,", key=text.rfind) for text in commas if "." in text}
    last_marks |= {"." for text in commas if text.count(",") > 1}
    if last_marks:
        return last_marks.pop() if len(last_marks) == 1 else None
    if all(re.fullmatch(_GROUPED[","], text) for text in commas):
        return None
    dots = (_bare(text) for text in texts if "." in text and is_number(text))
    return None if dotted or not all(re.fullmatch(_GROUPED["."], t) for t in dots) else ","


def read_numbers(texts: Sequence[str], decimal: str) -> np.ndarray:
    """Return the value of each text, and NaN for one that is not a number."""
    group = "." if decimal == "," else ","
    grouped, truth = re.compile(_GROUPED[group]), {"true": "1", "false": "0"}

    def plain(text: str) -> str:
        text = truth.get(text.casefold()) or _bare(text)
        if group in text:
            text = text.replace(group, "") if grouped.fullmatch(text) else ""
        return text.replace(decimal, ".")

    values = np.array(pd.to_numeric(np.array(list(map(plain, texts)), object), "coerce"), float)
    return values / [100 if "%" in text else 1 for text in texts]


def read_dates(texts: Sequence[str], form: str) -> np.ndarray:
    """Return days since 1970, and NaN for a text that is not a date in this format."""
    dates = pd.to_datetime(list(texts), format=form, errors="coerce", utc=True)
    return np.array((dates - _EPOCH) / DAY, float)


def date_formats(texts: Sequence[str]) -> list[str]:
    """Return the format in which most texts are dates, if any. Two if day and month can swap."""
    dates = [text for text in texts if _DATE.fullmatch(text)]
    if 2 * len(dates) <= len(texts):
        return []
    forms = ["ISO8601"]
    if not dates[0][:4].isdigit():
        with warnings.catch_warnings(action="ignore"):  # of the order that was not asked for
            guesses = (
                guess_datetime_format(t, first) for t in dates[:9] for first in (False, True)
            )
            forms = sorted({form for form in guesses if form})
    read = {form: read_dates(dates, form) for form in forms}
    most = max((np.isfinite(days).sum() for days in read.values()), default=0)
    best = {days.tobytes(): form for form, days in read.items() if np.isfinite(days).sum() == most}
    return list(best.values()) if most >= 0.8 * len(dates) else []
