"""Users' models with their rows. The first two need no framework."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from device_checks.check import examples

TITLES = {"mlp": "MLP", "cnn": "CNN", "resnet": "ResNet-18", "transformer": "transformer"}


def _mlp(params: Any, x: jax.Array) -> jax.Array:
    for i, layer in enumerate(params.values()):
        x = (jax.nn.relu(x) if i else x) @ layer["w"] + layer["b"]
    return x


def _cnn(params: Any, x: jax.Array) -> jax.Array:
    for layer in (params["0"], params["1"]):
        axes = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(x, layer["w"], (1, 1), "SAME", dimension_numbers=axes)
        window = 1, 2, 2, 1
        x = lax.reduce_window(jax.nn.relu(x + layer["b"]), -np.inf, lax.max, window, window)
    return _mlp({name: params[name] for name in "23"}, x.reshape(len(x), -1))


_PLAIN = {
    "mlp": (_mlp, (784,), [(784, 512), (512, 512), (512, 10)]),
    "cnn": (_cnn, (28, 28, 1), [(3, 3, 1, 32), (3, 3, 32, 64), (3136, 128), (128, 10)]),
}


def model_and_rows(name: str, n: int) -> tuple[Callable[..., Any], Any, jax.Array, np.ndarray]:
    """Return one of the benchmark's models as apply_fn and weights, n rows, and ten classes."""
    random, (x, y) = np.random.default_rng(1), examples(n, 10)
    if name in _PLAIN:
        apply_fn, shape, shapes = _PLAIN[name]
        params = {
            str(i): {"w": random.normal(size=s) / np.prod(s[:-1]) ** 0.5, "b": np.zeros(s[-1])}
            for i, s in enumerate(shapes)
        }
        return apply_fn, *jax.device_put((params, 10 * x.reshape(n, *shape))), y

    from benchmarks.networks import NETWORKS

    network = NETWORKS[name]()
    x = random.random((n, 32, 32, 3)) if name == "resnet" else random.integers(30_000, size=(n, 32))
    with jax.default_device(jax.devices("cpu")[0]):
        variables = jax.device_get(network.init(jax.random.key(0), x[:1]))
    params = variables.pop("params")
    return lambda p, x: network.apply(variables | {"params": p}, x), *jax.device_put((params, x)), y
