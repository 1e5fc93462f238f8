"""MNIST and Fashion-MNIST through tensorflow-datasets, whose own builders need TensorFlow."""

import gzip
import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.image_classification.mnist import MNIST, FashionMNIST

from ntrf_jax.data.catalogue import DOWNLOAD_ERRORS, brief, prepared_builder, records

FILES = [
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
# Images per record. Parsing a record each would take longer than the bounds do.
_BLOCK = 1000


class NtrfMnist(tfds.core.GeneratorBasedBuilder):
    """The original files, in numbered blocks."""

    VERSION = tfds.core.Version("1.0.0")
    title, original, url_infos = "MNIST", MNIST, MNIST.url_infos
    # Of the four files once unpacked, since distributions compress them again.
    sha256 = "b2d8f5bf39174ee5ffeefa97e42d673c35432b411bb5d1f74fbbeddae7f1690a"
    folder: Path | None = None

    def _info(self) -> Any:
        def block(*shape: int) -> Any:
            return tfds.features.Tensor(shape=(_BLOCK, *shape), dtype=np.uint8, encoding="bytes")

        features = {"position": np.int64, "images": block(28, 28), "labels": block()}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        if self.folder is None:
            paths = dl_manager.download([self.original.URL + name for name in FILES])
        else:
            paths = [self.folder / name for name in FILES]
        parts = [gzip.decompress(path.read_bytes()) for path in paths]
        if hashlib.sha256(b"".join(parts)).hexdigest() != self.sha256:
            raise OSError("their checksum differs")
        splits = {"train": parts[:2], "test": parts[2:]}
        return {split: self._generate_examples(*pair) for split, pair in splits.items()}

    def _generate_examples(self, images: bytes, labels: bytes) -> Iterator[tuple[int, Any]]:
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, _BLOCK, 28, 28)
        classes = np.frombuffer(labels, np.uint8, offset=8).reshape(-1, _BLOCK)
        for position, (x, y) in enumerate(zip(pixels, classes, strict=True)):
            yield position, {"position": position, "images": x, "labels": y}


class NtrfFashionMnist(NtrfMnist):
    """Zalando's images of clothes, in the same format."""

    title, original, url_infos = "Fashion-MNIST", FashionMNIST, FashionMNIST.url_infos
    sha256 = "14410854cf7a289477dcfc7df3f8ec24741e281cdcc425ede0d9a748ca630214"


BUILDERS = {"mnist": NtrfMnist, "fashion-mnist": NtrfFashionMnist}


def read_mnist(name: str, split: str, data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a split's images and labels in their original order."""
    kind = BUILDERS[name]
    if data_dir is None:
        return _downloaded(kind, split)
    if missing := [file for file in FILES if not (data_dir / file).is_file()]:
        raise FileNotFoundError(f"{data_dir} lacks {', '.join(missing)} (gzipped, as published).")

    def make(**options: Any) -> NtrfMnist:
        builder = kind(**options)
        builder.folder = data_dir
        return builder

    try:
        with prepared_builder(make, data_dir) as builder:
            return _examples(builder, split)
    except (OSError, EOFError, zlib.error) as error:
        raise OSError(
            f"{data_dir} does not hold the original {kind.title} files: {brief(error)}"
        ) from error


def _downloaded(kind: type[NtrfMnist], split: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        with prepared_builder(kind, None) as builder:
            return _examples(builder, split)
    except DOWNLOAD_ERRORS as error:
        raise OSError(
            f"Could not download {kind.title}. Fetch {', '.join(FILES)} from {kind.original.URL} "
            "and pass their folder as --data-dir, or use --data mnist-5k, which is offline. "
            f"Cause: {brief(error)}"
        ) from error


def _examples(builder: Any, split: str) -> tuple[np.ndarray, np.ndarray]:
    blocks = sorted(records(builder, split), key=lambda block: block["position"])
    images, labels = (np.concatenate([b[key] for b in blocks]) for key in ("images", "labels"))
    return images, labels.astype(np.int64)
