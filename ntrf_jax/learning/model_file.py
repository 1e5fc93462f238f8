"""Fitted estimators on disk: a NumPy .npz archive with a JSON header, and no pickles."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ntrf_jax.compat.stax_layers import Layer
from ntrf_jax.data.arrays import open_npz
from ntrf_jax.data.columns import Column
from ntrf_jax.data.duplicates import Groups
from ntrf_jax.data.encoding import Encoding
from ntrf_jax.data.preparation import Filling, Preparation
from ntrf_jax.data.scaling import Compression, RangeScaling
from ntrf_jax.files import replacing

FORMAT_VERSION = 3
_VALUES = (
    *("ridge_", "ridge_rows_", "route_", "residual_", "n_features_in_", "input_shape_"),
    *("notes_", "calibration_", "diagonal_", "group_column_", "group_count_", "withheld_"),
)
_ARRAYS = ("dual_coef_", "intercept_", "totals_", "columns_", "variance_terms_")
# They may hold Python strings, which only a pickle could put in an array.
_LISTS = ("classes_", "feature_names_in_")
_STEPS = {"filling": Filling, "compression": Compression, "scaling": RangeScaling}
_CONTAINERS = {"dict": dict, "tuple": tuple, "list": list}

Fitted = dict[str, Any]
"""An estimator's attributes by name.

`probe` holds outputs by which its `kernel_fn` is known, and `network` the stax layers that make it.
"""


def write_model(path: Path, estimator: str, params: dict[str, Any], fitted: Fitted) -> None:
    """Write to exactly `path`, atomically."""
    preparation: Preparation = fitted["preparation_"]
    header = {
        "format_version": FORMAT_VERSION,
        "estimator": estimator,
        "params": params,
        "preprocessing": preparation.method,
        "encoding": preparation.encoding,
        "network": fitted.get("network"),
        "values": {name: fitted[name] for name in _VALUES if name in fitted},
        "ridge_errors": list(fitted["ridge_errors_"].items()),
        "lists": {n: [fitted[n].dtype.str, fitted[n].tolist()] for n in _LISTS if n in fitted},
    }
    arrays = {name: fitted[name] for name in (*_ARRAYS, "probe") if name in fitted}
    leaves, structure = jax.tree.flatten(fitted["rows_"])
    if structure.num_nodes == 1:
        arrays["rows_"] = _storable(leaves[0])
    else:
        header["inputs"] = _skeleton(jax.tree.unflatten(structure, range(len(leaves))))
        arrays |= {f"rows_{i}": _storable(leaf) for i, leaf in enumerate(leaves)}
    for part in (fitted["groups_"], *(getattr(preparation, step) for step in _STEPS)):
        arrays |= part._asdict() if part else {}
    text = json.dumps(header, default=lambda value: value.tolist())
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, header=np.array(text), **arrays)


def _storable(array: np.ndarray) -> np.ndarray:
    """NumPy would write bfloat16 as bytes of no type."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _skeleton(inputs: Any) -> Any:
    """Return a model's pytree of inputs, whose leaves are numbers, as [kind, children]."""
    if inputs is None or isinstance(inputs, int):
        return inputs
    if type(inputs) not in _CONTAINERS.values():
        raise TypeError(
            f"Inputs in a {type(inputs).__name__} cannot be saved. Use a dict or tuple."
        )
    children = inputs.items() if isinstance(inputs, dict) else enumerate(inputs)
    return [type(inputs).__name__, [[key, _skeleton(child)] for key, child in children]]


def _inputs(skeleton: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(skeleton, list):
        return None if skeleton is None else arrays[f"rows_{skeleton}"]
    children = {key: _inputs(child, arrays) for key, child in skeleton[1]}
    return children if skeleton[0] == "dict" else _CONTAINERS[skeleton[0]](children.values())


def read_model(path: Path) -> tuple[str, dict[str, Any], Fitted]:
    """Return the estimator's name, its parameters and its attributes, from any released version."""
    try:
        with open_npz(path) as archive:
            arrays = dict(archive)
        header = json.loads(str(arrays.pop("header")))
        version = header["format_version"]
        if version == 1:
            _upgrade_version_1(header, arrays)
        if version in (1, 2):
            header["values"] |= dict.fromkeys(("group_column_", "group_count_", "withheld_"))
        if version in (1, 2, FORMAT_VERSION):
            return header["estimator"], _in_effect(header["params"]), _fitted(header, arrays)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a saved ntrf_jax model, or is damaged: {error}") from None
    raise ValueError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade ntrf_jax."
    )


def _upgrade_version_1(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """It had no weights, no calibration and no noise term."""
    header |= {"encoding": None, "ridge_errors": []}
    header["values"] |= {"ridge_rows_": 0, "notes_": [], "calibration_": None, "diagonal_": None}
    amplitude = arrays["amplitude_"]
    arrays |= {"totals_": arrays["sizes"].astype(float), "columns_": arrays["kept"]}
    arrays["variance_terms_"] = np.array([amplitude, 0 * amplitude, np.nan * amplitude])
    if "centre" in arrays:
        arrays |= {"fill": arrays["centre"], "marked": np.zeros(0, int)}


def _in_effect(params: dict[str, Any]) -> dict[str, Any]:
    """A file may hold options that its kernel does not use, which an estimator refuses."""
    unused = {None: (), "precomputed": ("depth", "get")}.get(params["kernel"], ("depth",))
    return {name: value for name, value in params.items() if name not in unused}


def _fitted(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Fitted:
    def part(kind: Any) -> Any:
        return kind(*(arrays[n][()] for n in kind._fields)) if kind._fields[0] in arrays else None

    encoding = header["encoding"]
    encoding = encoding and Encoding([Column(*column) for column in encoding[0]], encoding[1])
    steps = {step: part(kind) for step, kind in _STEPS.items()}
    return {
        **header["values"],
        **{name: arrays[name] for name in (*_ARRAYS, "probe") if name in arrays},
        **{name: np.array(values, dtype) for name, (dtype, values) in header["lists"].items()},
        "ridge_errors_": dict(header["ridge_errors"]),
        "rows_": _inputs(header.get("inputs", ""), arrays),
        "network": header.get("network") and Layer.from_json(header["network"]),
        "groups_": part(Groups),
        "preparation_": Preparation(header["preprocessing"], encoding, **steps),
    }
