"""The one writer of a command's output folder."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import math
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import ntrf_jax
from ntrf_jax.cli.folder import check_spares_input, checksum, holding, set_aside
from ntrf_jax.files import replacing
from ntrf_jax.progress import Progress, prefixed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
_RECORD = "results.json"
# Options that say where things lie or go, and do not change the results.
_PLACES = ("command", "out", "overwrite", "data", "data_dir", "file", "json", "test")
_DATA_KEYS = ("name", "n", "classes", "sha256")
_LIBRARIES = ("jax", "jaxlib", "neural-tangents", "optax", "tensorflow-datasets", "numpy", "scipy")


def plain(value: Any) -> Any:
    """Return data fit for strict JSON: infinity becomes "inf" or "-inf", and NaN null."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


@contextlib.contextmanager
def result_folder(args: argparse.Namespace, files: Sequence[str]) -> Iterator["ResultFolder"]:
    """Hold the command's folder, which gets results.json and these files."""
    path: Path = args.out or Path(f"ntrf-{args.command}")
    for source in (args.data, getattr(args, "test", None)):
        check_spares_input(Path(source or "").expanduser(), [path / n for n in (_RECORD, *files)])
    with holding(path):
        yield ResultFolder(path, args, files)


class ResultFolder:
    """Holds results.json and the files drawn from it, each replaced whole or not at all.

    A folder with results of the same command, settings and data is resumed. Any other results
    are refused without --overwrite, and even then stay until there are new ones to save. Only a
    file whose checksum shows it to be as a command wrote it is ever replaced.
    """

    def __init__(self, path: Path, args: argparse.Namespace, files: Sequence[str]) -> None:
        """Options that `args` leaves at their defaults get those that the results began with."""
        self.path, self._args, self._files, self._remarks = path, args, files, []
        self.record: dict[str, Any] = {}
        self._earlier = _read_record(path / _RECORD)
        self._was_unedited, self._written = _is_unedited(self._earlier), []
        self._checksums: dict[str, str] = dict(self._earlier.get("files", {}))
        present = [name for name in (_RECORD, *files) if (path / name).exists()]
        if args.overwrite:
            if edited := [n for n in present if n in self._checksums and not self._is_ours(n)]:
                raise FileExistsError(
                    f"{path} holds {', '.join(edited)}, edited since it was written. Even "
                    "--overwrite keeps that: move or delete it, or choose another --out."
                )
        elif present and not self._earlier:
            raise self._refusal(f"{', '.join(present)} from another source")
        elif self._earlier.get("command") == args.command:
            self._resume_defaults()

    def _resume_defaults(self) -> None:
        for name, value in self._earlier.get("defaults", {}).items():
            if getattr(self._args, name) in (None, "auto"):
                setattr(self._args, name, value)
                self._remarks.append(
                    f"These results began with --{name} {value} as the default. "
                    "--overwrite starts again with today's."
                )

    def _refusal(self, found: str) -> FileExistsError:
        return FileExistsError(
            f"{self.path} holds {found}. Choose another --out, or pass --overwrite."
        )

    def begin(self, data: Mapping[str, Any]) -> None:
        """Start the results for these data, or go on with the folder's own."""
        args, old, data = self._args, self._earlier, plain(data)
        settings = plain({name: v for name, v in vars(args).items() if name not in _PLACES})
        identity = {"format_version": FORMAT_VERSION, "command": args.command}
        if args.overwrite or not old:
            self.record = {**identity, "settings": settings, "data": data, "seed": args.seed}
            self.record |= {**_environment(), "complete": False, "results": {}, "parts": {}}
            return
        changed = [key for key, value in identity.items() if old[key] != value] or [
            *(key for key, value in settings.items() if old["settings"].get(key) != value),
            *["data"] * any(old["data"].get(key) != data[key] for key in _DATA_KEYS),
        ]
        if changed:
            raise self._refusal(f"results that differ in {', '.join(changed).replace('_', ' ')}")
        self.record = old

    def part(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return a part of the results as JSON holds it, computed and saved unless it is there."""
        results = self.record["results"]
        if name not in results:
            results[name] = plain(compute())
            self.record["parts"][name], self.record["complete"] = _environment(), False
            for stale in self._files:
                if self._is_ours(stale):
                    (self.path / stale).unlink()
                elif self.record is not self._earlier:
                    self._keep(stale)
            self._save()
        return results[name]

    def by_width(
        self,
        widths: Sequence[int],
        study: Callable[..., Any],
        progress: Progress,
        shape: tuple[int, ...],
        meanwhile: Callable[[], Any] = lambda: None,
    ) -> list[Any]:
        """Return study(width=m, progress=...) for each width in rising order, each a saved part.

        For data of a small `shape` the widest runs beside the others, and beside `meanwhile`.
        """
        from ntrf_jax.cli.ahead import is_light, started

        def at(width: int, progress: Progress) -> Any:
            return study(width=width, progress=progress)

        def saved(width: int, job: Callable[[Progress], Any]) -> Any:
            return self.part(f"width_{width}", partial(job, prefixed(progress, f"m = {width}")))

        *others, widest = sorted(set(widths))
        is_early = f"width_{widest}" not in self.record["results"]
        is_early &= is_light(shape, widest, self._args.depth)
        with (started if is_early else contextlib.nullcontext)(partial(at, widest)) as last:
            records = [saved(width, partial(at, width)) for width in others]
            if is_early:
                meanwhile()
            return [*records, saved(widest, last)]

    def finish(self, stem: str, figure: "Figure", *pages: "Figure") -> None:
        """Save the figure as PNG, and with any further pages as PDF. That completes the results."""
        import matplotlib
        from matplotlib.backends.backend_pdf import PdfPages

        figure.savefig(png := io.BytesIO(), format="png", dpi=200, pil_kwargs={"compress_level": 2})
        figure.set_layout_engine("none")  # the panels have found their places
        fonts = matplotlib.rc_context({"pdf.fonttype": 42})  # journals refuse Type 3
        with fonts, PdfPages(pdf := io.BytesIO()) as document:
            for page in (figure, *pages):
                document.savefig(page, dpi=200)
        self.write(f"{stem}.png", png.getvalue())
        self.write(f"{stem}.pdf", pdf.getvalue())
        self.record["complete"] = True
        self._save()

    def write(self, name: str, content: bytes) -> None:
        """Write one more file, unless the one there may hold somebody's work."""
        if (self.path / name).exists() and not self._is_ours(name):
            self._remarks.append(f"Left {name} as it is, since it may have been edited.")
            return
        with replacing(self.path / name) as file:
            file.write(content)
        self._checksums[name] = checksum(content)
        self._written.append(name)
        self._save()

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and checksum(path.read_bytes()) == self._checksums.get(name)

    def _keep(self, name: str) -> None:
        if (self.path / name).exists():
            self._remarks.append(f"Kept the earlier {name} as {set_aside(self.path / name).name}.")
        self._checksums.pop(name, None)

    def _save(self) -> None:
        """Resumed results keep all that the record holds, and so whatever was added by hand."""
        resumed, current = self.record is self._earlier, _read_record(self.path / _RECORD)
        if not resumed and not _is_unedited(current):
            self._keep(_RECORD)
        self.record["files"] = self._checksums
        if not resumed or self._was_unedited:
            self.record["checksum"] = _record_checksum(self.record)
        with replacing(self.path / _RECORD) as file:
            file.write((json.dumps(self.record, indent=1, allow_nan=False) + "\n").encode())

    def summary(self) -> str:
        """Say what was written, and what was kept."""
        names = " and ".join(filter(None, [", ".join(sorted(self._written)), _RECORD]))
        return "\n".join(["", *self._remarks, f"Wrote {names} to {self.path}"])


def _version(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def _environment() -> dict[str, Any]:
    own = {"python": platform.python_version(), "ntrf_jax": ntrf_jax.__version__}
    return {
        "versions": own | {name: _version(name) for name in _LIBRARIES},
        "device": {
            "platform": jax.default_backend(),
            "kind": jax.devices()[0].device_kind,
            "count": jax.device_count(),
        },
    }


def _record_checksum(record: dict[str, Any]) -> str:
    return checksum(json.dumps(record | {"checksum": None}, sort_keys=True).encode())


def _is_unedited(record: dict[str, Any]) -> bool:
    return record.get("checksum") == _record_checksum(record)


def _read_record(path: Path) -> dict[str, Any]:
    """Return a results.json with all of today's keys, or nothing if the file is not one."""
    try:
        record = json.loads(path.read_bytes())
        origin = {key: record[key] for key in ("versions", "device")}
        record["parts"] = dict.fromkeys(record["results"], origin) | record.get("parts", {})
        if record["format_version"] == 1 and "preprocessing" not in record["settings"]:
            _add_first_defaults(record)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    return record


def _add_first_defaults(record: dict[str, Any]) -> None:
    """Name what the first release did without being asked, so that the same command still fits."""
    is_table = record["data"]["preprocessing"].startswith("columns")
    defaults: dict[str, Any] = {"preprocessing": "range"} if is_table else {}
    if record["settings"].get("cutoff") == 0.2:
        defaults["cutoff"] = 0.2
    record["defaults"] = defaults
    record["settings"] |= {"preprocessing": "auto"} | defaults
