"""Supervised data sets from the catalogue of tensorflow-datasets."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import download_manager, downloader, extractor

from ntrf_jax.cache import cache_folder
from ntrf_jax.memory import require_host_memory

# What TFDS raises when a file cannot be fetched, or is not the one that it expects.
DOWNLOAD_ERRORS = (
    OSError,
    tfds.download.DownloadError,
    download_manager.NonMatchingChecksumError,
)


def prepare(builder: Any, data_dir: Path | None) -> None:
    """Download and prepare quietly. Files in `data_dir` are used instead of downloads."""
    config = tfds.download.DownloadConfig(manual_dir=data_dir, try_download_gcs=False)
    # With its usual ten retries, an offline machine would wait minutes for the error.
    usual, downloader.MAX_RETRIES = downloader.MAX_RETRIES, 2
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            builder.download_and_prepare(download_config=config)
    finally:
        downloader.MAX_RETRIES = usual


@contextlib.contextmanager
def prepared_builder(make: Callable[..., Any], data_dir: Path | None) -> Iterator[Any]:
    """Yield the copy in TFDS's shared folder if there is one, and otherwise our own.

    That folder is only read, since other programs expect TensorFlow's format under each name. No
    earlier copy stands in for the files in `data_dir`.
    """
    if data_dir is None and (shared := make()).is_prepared():
        yield shared
        return
    kept = cache_folder() / "datasets"
    with tempfile.TemporaryDirectory() as passing:
        own = make(data_dir=kept if data_dir is None else passing, file_format="parquet")
        prepare(own, data_dir)
        yield own


def records(builder: Any, split: str) -> Iterator[Any]:
    """Yield a prepared split's records."""
    if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
        yield from tfds.as_numpy(builder.as_dataset(split=split))  # pyright: ignore
        return
    count = len(source := builder.as_data_source(split))
    for first in range(0, count, 1000):
        yield from source.__getitems__(range(first, min(first + 1000, count)))


def brief(error: Exception) -> str:
    """Return the start of an error's text; those of TFDS run to pages."""
    return " ".join(str(error).split())[:200]


def read_catalogue(name: str, split: str, data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a split's inputs and labels, in the order in which TFDS stores them."""
    try:
        make = functools.partial(tfds.builder, name, try_gcs=False)
        if make().info.supervised_keys is None:
            raise ValueError(f"tfds:{name} is not a supervised data set: it names no label.")
        with prepared_builder(make, data_dir) as builder:
            if split not in (splits := builder.info.splits):
                raise ValueError(f"tfds:{name} has no split {split}, only {', '.join(splits)}.")
            return _examples(builder, split)
    except tfds.core.DatasetNotFoundError:
        raise ValueError(f"tensorflow-datasets has no data set {name}.") from None
    except (ImportError, extractor.ExtractError) as error:
        if not isinstance(error, ImportError) and not isinstance(error.__cause__, ImportError):
            raise OSError(f"Could not unpack tfds:{name}. Cause: {brief(error)}") from error
        raise ImportError(
            f"tfds:{name} needs more packages to be prepared or read. For TensorFlow, install the "
            f'extra: pip install ".[tensorflow]". Cause: {brief(error)}'
        ) from error
    except DOWNLOAD_ERRORS as error:
        raise OSError(
            f"Could not fetch tfds:{name}. Put its files in a folder and pass that as --data-dir. "
            f"Cause: {brief(error)}"
        ) from error


def _examples(builder: Any, split: str) -> tuple[np.ndarray, np.ndarray]:
    info, count = builder.info, builder.info.splits[split].num_examples
    input_key, label_key = info.supervised_keys[:2]
    inputs, labels = [], []
    for row, record in enumerate(records(builder, split)):
        x, label = _features(record, input_key), np.asarray(record[label_key])
        if not inputs:
            require_host_memory(
                2 * count * x.nbytes, f"tfds:{info.name}", "Use a smaller data set."
            )
        if x.dtype.kind not in "biuf" or label.size != 1 or (inputs and x.shape != inputs[0].shape):
            raise ValueError(
                f"tfds:{info.name} needs numbers of one shape and a single label, but row {row} "
                f"has {x.dtype} inputs of shape {x.shape} and a label of shape {label.shape}."
            )
        inputs.append(x)
        labels.append(label.item())
    found = np.array(labels)
    return np.stack(inputs), np.char.decode(found) if found.dtype.kind == "S" else found


def _features(record: dict[str, Any], key: Any) -> np.ndarray:
    """Return one example's input. Several features are joined into a table row."""
    names = [key] if isinstance(key, str) else list(key.values() if isinstance(key, dict) else key)
    parts = jax.tree.leaves([record[name] for name in names])
    return (
        np.atleast_1d(parts[0]) if len(parts) == 1 else np.concatenate(list(map(np.ravel, parts)))
    )
