"""Data, timing and table rows for the benchmark's cases."""

import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import ntrf_jax as ntrf

DEPTH = 5
RADII = [0.5 * 2**k for k in range(8)]
HEADER = (
    "| Work | Ours (s) | First call (s) | Peak (GB) | Peer | Peer (s) | Ratio | Of limit | Note |\n"
    "|---|--:|--:|--:|---|--:|--:|---|---|"
)
# Quick calls are repeated for this long.
_LEAST_SECONDS = 0.3


class Inputs(NamedTuple):
    """Where the data is, and whether to shrink every case to a smoke test."""

    data_dir: Path | None
    quick: bool
    tables: Path | None

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def images(self, split: str = "train") -> ntrf.Dataset:
        if self.quick:
            return ntrf.load_dataset("mnist-5k")
        return ntrf.load_dataset("mnist", split=split, data_dir=self.data_dir)

    def digits(self, n: int | None = None) -> ntrf.Task:
        """MNIST 3 versus 8, or n of its rows."""
        return ntrf.binary_task(self.images(), subsample=100 if self.quick else n)


def random_rows(n: int, d: int, seed: int = 0) -> np.ndarray:
    """Return rows that are uniform on the sphere."""
    return ntrf.normalize_rows(np.random.default_rng(seed).normal(size=(n, d)))


class Timing(NamedTuple):
    """Seconds of the fastest call and of the first, the first's peak GB, and its result."""

    best: float
    first: float
    peak: float
    result: Any


def _clock(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def resident_peak(who: int = resource.RUSAGE_SELF) -> float:
    """Return the most host memory held, in GB."""
    return resource.getrusage(who).ru_maxrss * (1e-9 if sys.platform == "darwin" else 1024e-9)


def _first_call(function: Callable[[], Any]) -> Timing:
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    seconds, result = _clock(function)
    stats = jax.local_devices()[0].memory_stats()
    peak = stats["peak_bytes_in_use"] / 1e9 if stats else resident_peak()
    return Timing(seconds, seconds, peak, result)


def race(ours: Callable[[], Any], *peers: Callable[[], Any], repeats: int = 3) -> list[Timing]:
    """Return our timing and, if there are peers, the fastest one's.

    After its first call each takes turns with the others, so that all meet the same noise.
    """
    functions = [ours, *peers]
    timings = [_first_call(function) for function in functions]
    rounds, start = 0, time.perf_counter()
    while rounds < repeats or (repeats and time.perf_counter() - start < _LEAST_SECONDS):
        rounds += 1
        for i, function in enumerate(functions):
            timings[i] = timings[i]._replace(best=min(timings[i].best, _clock(function)[0]))
    return [timings[0], *sorted(timings[1:], key=lambda timing: timing.best)[:1]]


def timed(function: Callable[..., Any], *args: Any, repeats: int = 3) -> Timing:
    """Time a call that has no peer."""
    return race(lambda: function(*args), repeats=repeats)[0]


class Row(NamedTuple):
    """One line of the table."""

    work: str
    ours: Timing
    peer: str = ""
    peer_seconds: float | None = None
    note: str = ""
    share: str = ""

    def __str__(self) -> str:
        ours, theirs = self.ours, self.peer_seconds
        against = ["", ""]
        if theirs is not None:
            ratio = theirs / ours.best
            against = [f"{theirs:.3g}", format(ratio, ".1f" if ratio >= 0.2 else ".2g") + "×"]
        cells = [self.work, f"{ours.best:.3g}", f"{ours.first:.3g}", f"{ours.peak:.1f}", self.peer]
        return f"| {' | '.join([*cells, *against, self.share, self.note])} |"


Case = Callable[[Inputs], Iterable[Row]]
