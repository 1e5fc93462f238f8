"""Time ntrf_jax beside the fastest fair set-up of each peer, with the results checked equal.

Each case runs in a process of its own, so that first calls and peak memory are its own.
"""

import argparse
import importlib.metadata
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import joblib
from benchmarks import (
    architectures,
    audit,
    bounds,
    estimators,
    kernels,
    own_models,
    own_theory,
    scale,
    survey,
    training,
)
from benchmarks.harness import HEADER, Inputs
from benchmarks.limits import describe_limits

GROUPS = (
    kernels,
    architectures,
    own_models,
    own_theory,
    bounds,
    training,
    audit,
    estimators,
    scale,
    survey,
)
CASES = {name: case for group in GROUPS for name, case in group.CASES.items()}


def run_case(name: str, inputs: Inputs) -> list[str]:
    """Return the table rows of one case."""
    return [str(row) for row in CASES[name](inputs)]


def describe_machine() -> str:
    """Name the device, the versions and the limits."""
    device = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    versions = f"Python {platform.python_version()}, JAX {importlib.metadata.version('jax')}"
    return f"{device}, {joblib.cpu_count()} cores, {versions}: {describe_limits()}"


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"starts of names (default: all): {' '.join(CASES)}"
    )
    parser.add_argument("--data-dir", type=Path, help="folder with MNIST's four .gz files")
    parser.add_argument("--tables", type=Path, help=".npz of classification tables, with folds")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks, not figures")
    args = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(args.cases or [""]))]
    if not names:
        parser.error(f"no case starts with {args.cases}")
    # The parent never touches a device, which leaves all of a GPU's memory to each case.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(pool.submit(describe_machine).result(), HEADER, sep="\n\n", flush=True)
        for name in names:
            rows = pool.submit(
                run_case, name, Inputs(args.data_dir, args.quick, args.tables)
            ).result()
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
