"""Let `pickle` and worker processes take a closure, such as a stax kernel."""

import pickle
import sys
from typing import Any

import cloudpickle

from ntrf_jax.compat.neural_tangents import kernel_fn_of, load_neural_tangents
from ntrf_jax.compat.stax_layers import layer_of


class Portable:
    """Unpickles as the value that it wraps."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        if (network := layer_of(self.value)).is_plain:
            return kernel_fn_of, (network,)
        return _restored, (cloudpickle.dumps(self.value), "neural_tangents" in sys.modules)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.value


def _restored(data: bytes, needs_neural_tangents: bool) -> Any:
    if needs_neural_tangents:  # a plain import of it would fail
        load_neural_tangents()
    return pickle.loads(data)
