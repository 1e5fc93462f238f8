"""The user's folder for what can be made again: data sets and compiled programs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return `NTRF_CACHE_DIR`, or the platform's usual place."""
    given = os.environ.get("NTRF_CACHE_DIR")
    return Path(given).expanduser() if given else platformdirs.user_cache_path("ntrf_jax", False)
