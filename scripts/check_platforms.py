"""Resolve the wheel's own dependencies for every supported platform and Python. It needs uv."""

import argparse
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLATFORMS = "x86_64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"
PYTHONS = ("3.14",)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wheel", type=Path)
wheel = parser.parse_args().wheel.resolve()


def resolves(platform: str, python: str, extra: str = "") -> bool:
    """Only ready wheels count, but for `promise`, which is pure Python and has none."""
    result = subprocess.run(
        [
            *("uv", "pip", "compile", "--quiet", "--only-binary=:all:", "--no-binary=promise"),
            *(f"--python-platform={platform}", f"--python-version={python}", "-"),
        ],
        input=f"ntrf-jax{extra} @ {wheel.as_uri()}",
        cwd=wheel.parent.anchor,  # away from the checkout, whose settings leave TensorFlow out
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(platform, python, extra, result.stderr if result.returncode else "resolves", flush=True)
    return not result.returncode


jobs = [*itertools.product(PLATFORMS, PYTHONS)]
jobs += [(PLATFORMS[0], PYTHONS[-1], extra) for extra in ("[cuda]", "[cuda12]")]
with ThreadPoolExecutor(4) as pool:
    sys.exit(not all(list(pool.map(lambda job: resolves(*job), jobs))))
