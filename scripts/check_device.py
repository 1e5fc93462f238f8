"""Check each hot path on JAX's default device against float64 on the host, and time its peer.

The data is generated. A check that fails, crashes or hangs is reported, and the others still run.
"""

import argparse
import faulthandler
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from device_checks import CHECKS
from device_checks.check import HEADER, describe_device, row_of

_MOST_SECONDS = 120


def _run(name: str, quick: bool) -> tuple[str, bool]:
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    return row_of(CHECKS[name], quick)


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> int:
    """Print a Markdown table, and return the number of failures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"starts of names: {' '.join(CHECKS)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks, not figures")
    text = "start no check after this long (default: %(default)s)"
    parser.add_argument("--minutes", type=float, default=7, help=text)
    args = parser.parse_args()
    names = [name for name in CHECKS if name.startswith(tuple(args.checks or [""]))]
    if not names:
        parser.error(f"no check starts with {args.checks}")
    start, failed, worker = time.perf_counter(), [], _new_worker()
    print(worker.submit(describe_device).result(), HEADER, sep="\n\n", flush=True)
    for name in names:
        if time.perf_counter() - start > 60 * args.minutes:
            print(f"| {name} | **not run**: out of time. Name it, or raise --minutes |", flush=True)
            failed.append(name)
            continue
        try:
            line, passed = worker.submit(_run, name, args.quick).result()
        except Exception as error:
            traceback.print_exception(error, limit=-3)
            line, passed = f"| {name} | **{type(error).__name__}** |", False
            worker.shutdown()  # a device may be unusable after a fault
            worker = _new_worker()
        print(line, flush=True)
        failed += [name] * (not passed)
    print(f"\nFailed: {', '.join(failed) or 'none'}, in {time.perf_counter() - start:.0f} s.")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
