"""Settings that make a command quick, and that the library itself leaves to its user."""

import contextlib
import gc
import glob
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ntrf_jax.cache import cache_folder

_MOST_CACHE_BYTES = 10**8
_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """Imports make millions of lasting objects, which the collector would visit again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Use JAX's persistent cache in our folder, unless the user has set one or cannot write."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    folder = cache_folder() / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if jax.config.values["jax_compilation_cache_dir"] or not os.access(folder, os.W_OK):
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": _MOST_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    compilation_cache.reset_cache()
    try:
        with _configured(ours), _replace_damaged_entries(folder):
            yield
    finally:
        compilation_cache.reset_cache()


@contextlib.contextmanager
def _replace_damaged_entries(directory: Path) -> Iterator[None]:
    """Delete the entries that JAX reports as unreadable. It never overwrites an existing one."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *details: Any) -> None:
        if not (match := _UNREADABLE_ENTRY.match(str(message))):
            return show_warning(message, *details)
        for path in directory.glob(f"{glob.escape(match[1])}-*"):  # JAX names only the function
            path.unlink(missing_ok=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE_ENTRY.pattern)
        warnings.showwarning = handle_warning
        yield


def compiling_quickly(is_small: bool) -> contextlib.AbstractContextManager[None]:
    """Halve a CPU's compile time for a job so small that it may as well run a few times slower."""
    from ntrf_jax.devices import on_cpu

    return _configured({"jax_disable_most_optimizations": True} if is_small and on_cpu() else {})


@contextlib.contextmanager
def _configured(settings: Mapping[str, object]) -> Iterator[None]:
    """Change JAX's settings for a while, in all threads."""
    import jax

    usual = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        for name, value in usual.items():
            jax.config.update(name, value)
