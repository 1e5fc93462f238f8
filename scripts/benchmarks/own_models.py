"""The empirical NTK of users' models, against every other way to it that is installed."""

import copy
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import ntrf_jax as ntrf
from benchmarks import tiled
from benchmarks.harness import Case, Inputs, Row, timed
from benchmarks.tiled import Tiled

HAS_TORCH = all(map(importlib.util.find_spec, ("torch", "torchjd", "nngeometry", "transformers")))
_RUN_WHOLE = "mlp", "neural-tangents 3"


class Setting(NamedTuple):
    """A model, and the best tile of each peer that takes one. With 0, the peer does not apply."""

    title: str
    n: int
    outputs: int
    neural_tangents: dict[int, int]  # by implementation
    torchjd: int
    nngeometry: int


SETTINGS = {
    "mlp": Setting("MLP 784-512-512-10", 4000, 10, {3: 1000}, 250, 2000),
    "cnn": Setting("CNN, ten outputs", 2000, 10, {1: 100, 3: 250}, 250, 500),
    "resnet": Setting("ResNet-18", 512, 1, {1: 50, 3: 100}, 128, 128),
    "transformer": Setting("transformer", 1000, 1, {1: 50}, 64, 0),
    "minilm": Setting("all-MiniLM-L6-v2, PyTorch", 512, 1, {}, 50, 0),
}


def rows_for(name: str, n: int, inputs: Inputs) -> Any:
    random = np.random.default_rng(0)
    if name in ("mlp", "cnn"):
        images = np.asarray(inputs.images().x[:n], np.float32) / 255
        return images.reshape((n, 784) if name == "mlp" else (n, 28, 28, 1))
    if name == "resnet":
        return random.random((n, 32, 32, 3), np.float32)
    tokens = random.integers(1000, 30_000, (n, 32))
    mask = np.arange(32) < random.integers(8, 33, (n, 1))
    return tokens if name == "transformer" else {"input_ids": tokens, "attention_mask": 1 * mask}


def _contest(name: str, x: Any) -> tuple[Callable[[], ntrf.Model], list[Callable[[], Tiled]]]:
    """Return what makes our model, and what makes each peer."""
    setting, peers, module = SETTINGS[name], [], None
    torch_peers: Any = HAS_TORCH and importlib.import_module("benchmarks.torch_peers")
    if name == "minilm":
        module = torch_peers.Sentences()
        ours = partial(ntrf.as_model, module)
    else:
        from benchmarks.networks import NETWORKS

        network = NETWORKS[name]()
        variables = jax.jit(network.init)(jax.random.key(0), x[:1])
        ours, params = partial(ntrf.as_model, network, variables), variables["params"]

        def apply_fn(params: Any, x: jax.Array) -> Any:
            return network.apply({**variables, "params": params}, x)

        peers += [
            partial(tiled.neural_tangents, apply_fn, params, *p)
            for p in setting.neural_tangents.items()
        ]
        peers.append(partial(tiled.vmapped_grad, apply_fn, params, setting.outputs))
        module = torch_peers.Twin(name, params) if HAS_TORCH else None
    if HAS_TORCH:
        peers.append(partial(torch_peers.torch_func, module, setting.outputs))
        for peer in ("torchjd", "nngeometry"):
            if tile := getattr(setting, peer):  # each leaves hooks on its module
                peers.append(
                    partial(
                        getattr(torch_peers, peer), copy.deepcopy(module), setting.outputs, tile
                    )
                )
    return ours, peers


def _check(name: str, found: Any, expected: Any) -> None:
    # A unit that rounds to the other side of zero changes a few entries by more than rounding.
    gap = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert gap < 1e-3, (name, gap)


def own_model(name: str, small: bool, inputs: Inputs) -> Iterator[Row]:
    os.environ["NTRF_MEMORY_GB"] = str(tiled.MEMORY_GB)
    setting = SETTINGS[name]
    n = inputs.size(100 if small else setting.n, 6)
    x = rows_for(name, n, inputs)
    make_model, peers = _contest(name, x)
    model = make_model()
    ours = timed(ntrf.empirical_ntk, model, x, repeats=1)
    kernel, seconds, firsts = np.asarray(ours.result), {}, {}
    for make in peers:
        peer = make()
        if small or inputs.quick or 2 * peer.tile >= n or (name, peer.name) == _RUN_WHOLE:
            timing = timed(peer.matrix, x, repeats=1)
            _check(peer.name, timing.result, kernel)
            seconds[peer.name], firsts[peer.name] = timing.best, timing.first
        else:
            seconds[peer.name + " ‡"], tile = peer.estimate(x)
            _check(peer.name, tile, kernel[: peer.tile, peer.tile : 2 * peer.tile])
    best, *others = sorted(seconds, key=seconds.__getitem__)
    note = "; ".join(f"{other} {seconds[other]:.3g}" for other in others)
    note = f"its first call {firsts[best]:.3g}; {note}" if small else note
    yield Row(f"{setting.title}, n = {n:,}", ours, best, seconds[best], note)


def time_checks(name: str, inputs: Inputs) -> Iterator[Row]:
    """Time what precedes the kernel: tracing, the check of the rows, and that of the gradients."""
    n = inputs.size(512, 6)
    x = rows_for(name, n, inputs)
    model = _contest(name, x)[0]()

    def prepare_derivative(x: Any) -> None:
        model.derivative(model.taken(x), grouped=False)

    checks = timed(prepare_derivative, x, repeats=1)
    new_inputs = timed(prepare_derivative, jax.tree.map(lambda a: a[::-1].copy(), x), repeats=0)
    kernel = timed(ntrf.empirical_ntk, model, x, repeats=1)
    note = (
        f"{checks.first / (checks.first + kernel.first):.0%} of a first call; "
        f"{checks.best / kernel.best:.1%} of a warm one, "
        f"{new_inputs.first / kernel.best:.1%} on new inputs"
    )
    yield Row(f"tracing and checks, {SETTINGS[name].title}, n = {n:,}", checks, note=note)


CASES: dict[str, Case] = {
    f"own-{'small' if small else 'large'}-{name}": partial(own_model, name, small)
    for small in (False, True)
    for name in SETTINGS
    if HAS_TORCH or name != "minilm"
}
CASES |= {
    f"checks-{name}": partial(time_checks, name)
    for name in SETTINGS
    if HAS_TORCH or name != "minilm"
}
