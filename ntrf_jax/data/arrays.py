"""Read examples from a NumPy .npz file, never by unpickling."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ntrf_jax.checks import real_array, reject_rows
from ntrf_jax.data.dataset import Dataset

_INPUT_NAMES = ("x", "x_train", "features", "images", "data")
_LABEL_NAMES = ("y", "y_train", "labels", "label", "target")
# zipfile raises RuntimeError for flags or methods that it does not know, and OSError for offsets.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)
_HEADER_ERRORS = (SyntaxError, TokenError)  # NumPy parses an array's header as Python


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Open an archive without pickles. Raise ValueError for any damage found while it is open."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                # A wrong length in the zip directory turns the later entries into a comment.
                entries = archive.zip.infolist() if archive.zip else []
                if any(b"PK\x01\x02" in entry.comment for entry in entries):
                    raise zipfile.BadZipFile("the zip directory has a wrong length")
                yield archive
        except (*_ARCHIVE_ERRORS, *_HEADER_ERRORS) as error:
            raise ValueError(f"cannot unpack {path.name}, which is damaged ({error})") from None


def read_npz(path: Path, label: str | None, keep_labels: Sequence[str]) -> Dataset:
    """Read the inputs, such as x, and the labels, such as y. Rows are numbered from 0."""
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path.name} is not a .npz archive. Write one with numpy.savez(f, x=x, y=y)."
        )
    with open_npz(path) as archive:

        def pick(usual: tuple[str, ...], names: list[str]) -> str:
            matches = [name for name in names if name.casefold() in usual]
            if len(matches) != 1 and len(names) != 1:
                raise ValueError(
                    f"{path.name} must hold one array called {' or '.join(usual)}; it has "
                    f"{', '.join(archive.files) or 'none'}. --label can name the labels' array."
                )
            return (matches or names)[0]

        label_name = pick((label.casefold(),) if label else _LABEL_NAMES, archive.files)
        input_name = pick(_INPUT_NAMES, [name for name in archive.files if name != label_name])
        try:
            x, labels = archive[input_name], archive[label_name]
        except ValueError as error:
            raise ValueError(
                f"Cannot read {path.name} ({error}). Save it again with numpy.savez, as arrays of "
                "numbers or text: pickles are never loaded."
            ) from None
    data = checked_dataset(path.name, x, labels, keep_labels)
    return data._replace(notes=(f"inputs from {input_name}, labels from {label_name}", *data.notes))


def checked_dataset(
    name: str, x: np.ndarray, labels: np.ndarray, keep_labels: Sequence[str] = ()
) -> Dataset:
    """Return a data set of numbers, in which each example has one label or none."""
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if x.ndim < 2 or labels.shape != x.shape[:1] or not len(x):
        raise ValueError(
            f"{name} needs inputs of shape (n, features) or (n, height, width, ...) and labels of "
            f"shape (n,), with n ≥ 1; got {x.shape} and {labels.shape}."
        )
    if x.dtype.kind not in "biu":
        infinite = np.isinf(real_array(x, name)).reshape(len(x), -1).any(axis=1)
        reject_rows(infinite, f"{name} has infinite values", "Mend them, or make them NaN.")
    if labels.dtype.kind in "biu":
        return Dataset(name, x, labels, np.arange(len(x)))
    from ntrf_jax.data.labels import read_labels  # it loads pandas, which MNIST can do without

    found = read_labels(labels, keep_labels)
    if found.classes.dtype.kind == "f" and np.isfinite(found.classes).all():
        whole = np.clip(found.classes, -(2**53), 2**53).astype(np.int64)
        found = found._replace(classes=whole) if (whole == found.classes).all() else found
    return Dataset(name, x, found.values(), np.arange(len(x)), found.notes)
