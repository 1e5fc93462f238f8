"""The one callback through which long computations report progress."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called as progress(stage, done, total)."""


def silent(stage: str, done: float, total: float) -> None:
    """Ignore progress."""


def prefixed(progress: Progress, prefix: str) -> Progress:
    """Return a callback that names the enclosing job before each stage."""
    return lambda stage, done, total: progress(f"{prefix}: {stage}", done, total)


def part_of(progress: Progress, index: int, parts: int) -> Progress:
    """Return a callback for one of several equal parts of a stage."""
    return lambda stage, done, total: progress(stage, index + done / total, parts)
