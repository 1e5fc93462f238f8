"""Cuts through the records of `measure_lemmas`, and the exponents fitted to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ntrf_jax.experiments.summary import fitted_slope

Records = Sequence[dict[str, Any]]


def lemma_slices(records: Records, kind: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Cut a quantity along width (at the middle distance) and along distance (at the last width).

    `kind` is "measured" or "stated". Both cuts are means over seeds, shape (perturbations, points).
    """
    values = np.array([record[kind][name] for record in records], float).mean(axis=-1)
    return values[:, :, len(records[0]["distances"]) // 2].T, values[-1]


def exponents(records: Records, kind: str, name: str) -> list[float | None]:
    """Return the exponents of m and of ω, fitted to the worst perturbation."""
    axes = [record["width"] for record in records], records[-1]["distances"]
    worst = np.min if name == "least_hidden" else np.max
    return list(map(fitted_slope, axes, (worst(c, 0) for c in lemma_slices(records, kind, name))))


def ratios(records: Records, name: str) -> np.ndarray:
    """Return every measured value over its stated size."""
    measured, stated = (
        np.array([r[k][name] for r in records], float) for k in ("measured", "stated")
    )
    return measured[stated > 0] / stated[stated > 0]


def proved_parts(records: Records) -> Records:
    """Return the measurements inside the proved range, which earlier releases did not take."""
    return [record["proved"] for record in records if "proved" in record]
