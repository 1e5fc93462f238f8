"""The commands with their defaults, and imports: whole processes."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Case, Inputs, Row, race, resident_peak


def _python(*words: str) -> None:
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def start_up(inputs: Inputs) -> Iterator[Row]:
    alone = partial(_python, "-c", "import jax")
    for work, words, peers in (
        ("`ntrf --help`", ("-m", "ntrf_jax", "--help"), []),
        ("`import jax, ntrf_jax`", ("-c", "import jax, ntrf_jax"), [alone]),
        ("`load_neural_tangents`", ("-c", "import ntrf_jax as n; n.load_neural_tangents()"), []),
    ):
        ours, *theirs = race(partial(_python, *words), *peers, repeats=inputs.size(7, 0))
        ours = ours._replace(peak=resident_peak(resource.RUSAGE_CHILDREN))
        yield Row(work, ours, "`import jax`", theirs[0].best) if theirs else Row(work, ours)


def command(name: str, smaller: str, inputs: Inputs) -> Iterator[Row]:
    options = ["--subsample", "60", *smaller.split()] if inputs.quick else []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NTRF_CACHE_DIR"] = f"{folder}/cache"  # so the first run is cold
        words = "-m", "ntrf_jax", name, "--out", f"{folder}/out", "--overwrite", *options
        (ours,) = race(partial(_python, *words), repeats=inputs.size(1, 0))
    yield Row(f"`ntrf {name}`", ours._replace(peak=resident_peak(resource.RUSAGE_CHILDREN)))


CASES: dict[str, Case] = {
    "commands-start": start_up,
    **{
        f"commands-{name}": partial(command, name, smaller)
        for name, smaller in (
            ("reproduce", "--widths 16"),
            ("train", "--width 16"),
            ("compare", "--widths 16"),
            ("lemmas", "--widths 16"),
            ("audit", ""),
        )
    },
}
