"""What a check consists of, and its line in the table."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from benchmarks.harness import race

import ntrf_jax as ntrf

HEADER = (
    "| Work | Error | Ours (ms) | First call (s) | Peer | Peer (ms) | Ratio |\n"
    "|---|--:|--:|--:|---|--:|--:|"
)

Size = Callable[[Any, Any, Any], Any]
"""Picks among the values for an accelerator, for a CPU, and for --quick."""


class Check(NamedTuple):
    """`error` takes our result. It runs on the host in float64, and may not pass `tolerance`."""

    work: str
    ours: Callable[[], Any]
    peer: str
    peers: Sequence[Callable[[], Any]]
    error: Callable[[Any], float]
    tolerance: float
    x64: bool = False


def describe_device() -> str:
    """Name the device and the version of JAX."""
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"  # pyright: ignore


def sizer(quick: bool) -> Size:
    return lambda *values: values[2 if quick else jax.default_backend() == "cpu"]


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def widened(tree: Any) -> Any:
    """Return host arrays, with real numbers in float64."""
    return jax.tree.map(lambda a: np.asarray(a, float if a.dtype.kind == "f" else None), tree)


def typical_gap(found: Any, expected: Any) -> float:
    """The 90th percentile, since a unit that rounds across zero moves a few entries much more."""
    gaps = np.abs(np.asarray(found, float) - np.asarray(expected))
    return float(np.quantile(gaps, 0.9) / np.abs(np.asarray(expected)).max())


def examples(n: int, classes: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Return unit rows of 784 pixels that are correlated as images are, and learnable classes."""
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=n)
    causes = 0.7 * random.normal(size=(classes, 24))[labels] + random.normal(size=(n, 24))
    pixels = causes @ random.normal(size=(24, 784)) + 2 * random.normal(size=(n, 784))
    return ntrf.normalize_rows(np.maximum(pixels, 0)), labels


def row_of(make: Callable[[Size], Check], quick: bool) -> tuple[str, bool]:
    """Run a check. Return its line, and whether it passed."""
    try:
        check = make(sizer(quick))
    except ImportError as error:
        if error.name not in ("flax", "torch"):
            raise
        return f"| a model in {error.name} | skipped: {error} |", True
    with jax.enable_x64(check.x64):
        ours, peer = race(check.ours, *check.peers, repeats=0 if quick else 2)
    result = jax.device_get(ours.result)
    with on_host():
        error = check.error(result)
    passed = error <= check.tolerance
    cells = check.work, f"{error:.0e}" + " **too large**" * (not passed), f"{1e3 * ours.best:,.1f}"
    cells += f"{ours.first:.1f}", check.peer, f"{1e3 * peer.best:,.1f}"
    return f"| {' | '.join(cells)} | {peer.best / ours.best:.1f}× |", passed
