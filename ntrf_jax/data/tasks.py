"""Turn a data set into what the paper assumes: unit rows and ±1 labels."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ntrf_jax.checks import check_choice, check_count, name_rows, name_some, rows_numbered
from ntrf_jax.data.copies import find_sketched_copies
from ntrf_jax.data.dataset import Dataset
from ntrf_jax.data.preparation import DESCRIPTIONS, Preparation, Preprocessing
from ntrf_jax.data.preprocessing import normalize_rows
from ntrf_jax.data.sketch import sketch_rows
from ntrf_jax.data.sources import LIKE_MNIST


class Task(NamedTuple):
    """A binary problem on the unit sphere.

    Attributes:
        x: unit rows in float64, shape (n, d).
        y: +1 for the first of `classes` and -1 for the second, shape (n,).
        name: the data set's name.
        classes: the two labels.
        scaling: the preprocessing fitted on these rows; None for images, which need none.
        notes: what was done with the rows and the columns.
    """

    x: np.ndarray
    y: np.ndarray
    name: str
    classes: tuple[Any, Any]
    scaling: Preparation | None
    notes: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        """Return what an output records about its data."""
        method = DESCRIPTIONS[self.scaling.method if self.scaling else "unit"]
        return _description(self, list(self.classes), self.x, self.y) | {"preprocessing": method}


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """As `Task.describe`, for raw features and any number of classes. All rows have labels."""
    classes, indices = np.unique(dataset.labels, return_inverse=True)
    x = dataset.x if isinstance(dataset.x, np.ndarray) else np.array(dataset.x.to_csv(index=False))
    return _description(dataset, classes.tolist(), x, np.c_[indices, dataset.rows])


def _description(data: Task | Dataset, classes: list[Any], *arrays: np.ndarray) -> dict[str, Any]:
    """The hash tells whether results came from these very numbers."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return {
        "name": data.name,
        "n": len(data.x),
        "classes": classes,
        "notes": data.notes,
        "sha256": digest.hexdigest(),
    }


def with_labels(dataset: Dataset) -> Dataset:
    """Return the rows that have a label, with a note of the others."""
    labelled = dataset.labelled
    if labelled.all():
        return dataset
    part, note = (
        dataset.take(labelled),
        f"{name_rows(dataset.rows[~labelled])} set aside, as unlabelled",
    )
    return part._replace(labels=np.array(part.labels.tolist()), notes=(*part.notes, note))


def _classes(dataset: Dataset) -> list[Any]:
    return np.unique(dataset.labels[dataset.labelled]).tolist()


def find_classes(dataset: Dataset, wanted: Sequence[Any]) -> list[Any]:
    """Return the data's labels that `wanted` names, as values or as their text."""
    labels = _classes(dataset)
    spelled = {str(label): label for label in labels}
    found = [name if name in labels else spelled.get(str(name)) for name in wanted]
    if None in found or len(set(found)) < len(found):
        raise ValueError(
            f"Need different classes of {dataset.name}, which has {name_some(labels, 12)}; "
            f"got {name_some(wanted, 12)}."
        )
    return found


def two_classes(dataset: Dataset, classes: Sequence[Any] | None) -> tuple[Any, Any]:
    """Return the pair asked for. By default the only two, or the paper's 3 and 8 for MNIST."""
    labels = _classes(dataset)
    if classes is None:
        classes = (3, 8) if dataset.name in ("mnist-5k", *LIKE_MNIST) else labels[::-1]
    if len(classes) != 2:
        raise ValueError(
            f"Need exactly two classes, and {dataset.name} has {name_some(labels, 12)}. "
            "Choose two with --classes A B."
        )
    positive, negative = find_classes(dataset, classes)
    return positive, negative


def select(
    dataset: Dataset, classes: Sequence[Any] | None, subsample: int | None = None, seed: int = 0
) -> np.ndarray:
    """Return the indices of the labelled examples in `classes`, or of a sample, in order."""
    indices = np.flatnonzero(dataset.labelled)
    if classes is not None:
        indices = indices[np.isin(dataset.labels[indices], classes)]
    if subsample is None:
        return indices
    check_count(subsample, "subsample")
    if subsample > len(indices):
        raise ValueError(f"Cannot subsample {subsample:,} of {len(indices):,} examples.")
    return np.sort(np.random.default_rng(seed).choice(indices, subsample, replace=False))


def split_off(
    dataset: Dataset, share: float, seed: int, *, grouped: bool = True
) -> tuple[Dataset, Dataset]:
    """Return the rest of the data and a random share of its groups, each in its original order."""
    groups = _find_groups(dataset) if grouped else np.arange(len(dataset.x))
    if groups.max() < 1:
        raise ValueError("Need at least two examples or groups, so that one can be held out.")
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    is_held = np.isin(groups, order[: max(1, round(share * len(order)))])
    return dataset.take(np.flatnonzero(~is_held)), dataset.take(np.flatnonzero(is_held))


def _find_groups(dataset: Dataset) -> np.ndarray:
    """Return each row's group: by the column of identifiers, or else with its copies."""
    if dataset.group_column is not None:
        from ntrf_jax.data.identifiers import encode_identifiers  # it loads pandas

        return encode_identifiers(dataset.features()[dataset.group_column])
    rows = (
        dataset.x
        if dataset.is_images
        else Preparation.fit("robust", dataset.features(), keep=dataset.columns)[1]
    )
    return find_sketched_copies(sketch_rows(rows), np.unique_inverse(dataset.labels)[1]).indices


def binary_task(
    dataset: Dataset,
    classes: Sequence[Any] | None = None,
    *,
    subsample: int | None = None,
    seed: int = 0,
    scaling: Preparation | None = None,
    preprocessing: Preprocessing = "auto",
) -> Task:
    """Return two classes of a data set on the unit sphere; the first gets the label +1.

    Args:
        dataset: from `load_dataset`.
        classes: two labels. By default the only two, or 3 and 8 for MNIST.
        subsample: keep this many examples, drawn with `seed`. By default, all.
        seed: for the subsample.
        scaling: a training task's `scaling`, to prepare held-out table rows the same way.
        preprocessing: "robust", "range" or "unit". By default "unit" for images, else "robust".
    """
    dataset = with_labels(dataset)
    pair = two_classes(dataset, classes)
    chosen = dataset.take(select(dataset, pair, subsample, seed))
    return labelled_task(chosen, pair, preprocessing, scaling)


def labelled_task(
    dataset: Dataset,
    classes: tuple[Any, Any],
    preprocessing: Preprocessing,
    scaling: Preparation | None = None,
) -> Task:
    """Return the task of a data set that holds no classes but these two."""
    check_choice(preprocessing, "preprocessing", ("auto", "robust", "range", "unit"))
    if scaling and preprocessing not in ("auto", scaling.method):
        raise ValueError(f"That scaling is {scaling.method!r}, not {preprocessing!r}.")
    method = "unit" if dataset.is_images else "robust"
    method = method if preprocessing == "auto" else preprocessing
    features, notes = dataset.features(), list(dataset.notes)
    if dataset.group_column is not None:
        features = features.drop(columns=dataset.group_column)
        notes.append(f"{dataset.group_column}: left out, as it identifies groups of rows")
    with rows_numbered(dataset.rows):
        if scaling is not None:
            x = scaling(features)
        elif method == "unit":
            x = normalize_rows(Preparation("none")(features))
        else:
            scaling, x = Preparation.fit(method, features, keep=dataset.feature_columns)
    y = np.where(dataset.labels == classes[0], 1.0, -1.0)
    return Task(x, y, dataset.name, classes, scaling, (*notes, *(scaling.notes if scaling else ())))
