"""End a command cleanly on Ctrl-C, at any moment."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def interruptible(farewell: Callable[[], None]) -> Iterator[None]:
    """Exit at once where KeyboardInterrupt is unsafe or lost.

    Raised inside an import, it can crash an extension module or become another error. Raised in a
    callback of the garbage collector, it is ignored. Files are only ever replaced whole.
    """

    def leave() -> None:
        print("\x1b[?25h" * sys.stderr.isatty(), end="", file=sys.stderr)  # a bar hides the cursor
        farewell()
        os._exit(130)

    def on_signal(number: int, frame: Any) -> None:
        while frame is not None:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                leave()
            frame = frame.f_back
        raise KeyboardInterrupt

    def on_ignored(event: Any) -> None:
        leave() if event.exc_type is KeyboardInterrupt else usual_hook(event)

    usual_hook, usual_handler = sys.unraisablehook, signal.getsignal(signal.SIGINT)
    if (
        usual_handler is not signal.default_int_handler
        or threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    sys.unraisablehook = on_ignored
    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        sys.unraisablehook = usual_hook
        signal.signal(signal.SIGINT, usual_handler)
