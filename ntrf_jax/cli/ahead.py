"""Work on a command's longest part beside the others, which spend much of their time compiling."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import joblib

from ntrf_jax.memory import available_bytes
from ntrf_jax.models.network import weight_count
from ntrf_jax.progress import Progress

_MOST_ROWS = 2048


def is_light(shape: tuple[int, ...], width: int, depth: int) -> bool:
    """Whether two studies of such data fit side by side with room to spare."""
    n, d = shape
    weights = weight_count(d, width, depth)
    fits = 128 * weights + 64 * depth * n * (n + width) < available_bytes()
    return n <= _MOST_ROWS and fits and joblib.cpu_count() > 1


@contextlib.contextmanager
def started(job: Callable[[Progress], Any]) -> Iterator[Callable[[Progress], Any]]:
    """Begin a job, and yield a function that shows its progress and waits for its result.

    If the block is left early, the job ends at its next report of progress.
    """
    is_over, watchers = threading.Event(), list[Progress]()

    def report(stage: str, done: float, total: float) -> None:
        if is_over.is_set():
            raise CancelledError
        for watcher in watchers:
            watcher(stage, done, total)

    def result(progress: Progress) -> Any:
        watchers.append(progress)
        return future.result()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(job, report)
        try:
            yield result
        finally:
            is_over.set()


@contextlib.contextmanager
def loading_plots() -> Iterator[None]:
    """Import matplotlib beside a block that does not, and that waits for the compiler."""
    modules = "matplotlib.figure", "matplotlib.backends.backend_pdf", "fontTools.subset"
    with ThreadPoolExecutor(1) as pool:
        pool.map(importlib.import_module, modules)
        yield
