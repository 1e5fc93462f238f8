"""An output folder that one command holds at a time, and in which nobody's work is replaced."""

import contextlib
import hashlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = ".ntrf.lock"


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Create and lock the folder, or refuse at once. If it stays empty, it is removed again."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"Another ntrf command is writing to {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise OSError(
            f"Cannot write to {folder} ({error.strerror}). Choose another --out."
        ) from None
    try:
        yield
    finally:
        # Removed while held, since filelock then has whoever opened it start again. Windows
        # refuses that, and there filelock removes it.
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()


def check_spares_input(source: Path, outputs: Sequence[Path]) -> None:
    """Refuse to write over the data, under any of its names."""
    for output in outputs:
        if source.is_file() and output.exists() and output.samefile(source):
            raise FileExistsError(
                f"{output} is this command's input, and would be replaced. Choose another --out."
            )


def checksum(content: bytes) -> str:
    """Return what tells whether a file is still as it was written."""
    return hashlib.sha256(content).hexdigest()


def set_aside(path: Path) -> Path:
    """Rename a file to the first free name like audit.kept-1.csv."""
    names = (path.with_suffix(f".kept-{i}{path.suffix}") for i in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
