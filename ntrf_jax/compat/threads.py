"""Keep the host's BLAS threads from competing with XLA's."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_LOCK, _LIMIT, _USERS = threading.Lock(), contextlib.ExitStack(), list[None]()


@functools.cache
def _libraries() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX factors with SciPy's LAPACK
    return ThreadpoolController()


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """After a small LAPACK call, OpenBLAS's idle threads spin on the cores that XLA needs next."""
    # The limit is the whole process's, so the first thread in sets it and the last out lifts it.
    with _LOCK:
        if not _USERS:
            _LIMIT.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _USERS.append(None)
    try:
        yield
    finally:
        with _LOCK:
            _USERS.pop()
            if not _USERS:
                _LIMIT.close()
