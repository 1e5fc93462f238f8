"""The analytic and the empirical kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import architectures, peers
from benchmarks.harness import DEPTH

import ntrf_jax as ntrf
from device_checks.check import Check, Size, examples, typical_gap, widened
from device_checks.models import TITLES, model_and_rows


def _corner_error(kernel: Callable[[Any, Any], Any], x: Any, count: int) -> Callable[[Any], float]:
    """Compare the first rows against the last."""
    return lambda found: typical_gap(
        found[:count, -count:], kernel(widened(x[:count]), widened(x[-count:]))
    )


def analytic(dtype: str, size: Size) -> Check:
    n, kernel_fn = size(16_000, 3000, 40), peers.analytic_kernel_fn(DEPTH, 784)
    with jax.enable_x64(is_wide := dtype == "float64"):
        x = jnp.asarray(examples(n)[0], dtype)
    return Check(
        f"`analytic_ntk`, n = {n:,}, {dtype}",
        partial(ntrf.analytic_ntk, x, depth=DEPTH),
        "neural-tangents",
        [partial(kernel_fn, x)],
        _corner_error(kernel_fn, np.asarray(x), 20),
        1e-11 if is_wide else 1e-5,
        x64=is_wide,
    )


def architecture(name: str, size: Size) -> Check:
    """The peer computes one triangle of tiles."""
    n, tile = {
        "flattened": size((1024, 128), (128, 32), (4, 2)),
        "dense": size((12_000, 4000), (3000, 1000), (4, 2)),
    }.get(name, size((64, 16), (4, 2), (4, 2)))
    x, kernel_fn = 10 * examples(n)[0], architectures.network(name)
    x = x if name == "dense" else x.reshape(n, 28, 28, 1)[:, :: size(1, 1, 4), :: size(1, 1, 4)]
    x = jnp.asarray(x)

    @jax.jit
    def tiled(x: jax.Array) -> jax.Array:
        strips = x.reshape(-1, tile, *x.shape[1:])
        with jax.default_matmul_precision("highest"):
            pairs = np.stack(np.tril_indices(len(strips)), axis=1)
            return jax.lax.map(lambda pair: kernel_fn(*strips[pair], "ntk"), pairs)

    return Check(
        f"stax: {architectures.SETTINGS[name][0]}, n = {n:,}",
        partial(ntrf.analytic_ntk, x, kernel=kernel_fn),
        "neural-tangents",
        [partial(tiled, x)],
        _corner_error(jax.jit(partial(kernel_fn, get="ntk")), np.asarray(x), 2),
        1e-5,
    )


def empirical(size: Size) -> Check:
    n, width = size((12_000, 2048), (2000, 512), (40, 16))
    x, params = jnp.asarray(examples(n)[0]), ntrf.init_params(jax.random.key(0), 784, width, DEPTH)
    flipped = [w.T for w in params]
    kernel_fn = peers.empirical_kernel_fn(lambda p, x: peers.transposed_network(p, x) / width**0.5)
    return Check(
        f"`empirical_ntk`, n = {n:,}, m = {width}",
        partial(ntrf.empirical_ntk, params, x),
        "neural-tangents",
        [partial(kernel_fn, flipped, x)],
        lambda found: typical_gap(found[-32:, -32:], kernel_fn(*widened((flipped, x[-32:])))),
        1e-5,
    )


def _by_jacobians(apply_fn: Callable[..., Any], params: Any, x: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        of_row = jax.jacrev(lambda p, row: apply_fn(p, row[None])[0])
        leaves = jax.tree.leaves(jax.vmap(of_row, (None, 0))(params, x))
        flat = [leaf.reshape(len(x), -1) for leaf in leaves]
        return sum(j @ j.T for j in flat) / jnp.float32(leaves[0].shape[1])


def own_model(name: str, size: Size) -> Check:
    n = {"mlp": size(8000, 1000, 4), "cnn": size(512, 64, 4)}.get(name, size(256, 16, 4))
    apply_fn, params, x, _ = model_and_rows(name, n)
    plain = jax.jit(partial(_by_jacobians, apply_fn))
    structured = ntrf.load_neural_tangents().empirical_ntk_fn(
        apply_fn, vmap_axes=0, implementation=3
    )
    structured = jax.jit(jax.default_matmul_precision("highest")(structured))
    ways = (
        {"neural-tangents": partial(structured, x, None, params)} if name in ("mlp", "cnn") else {}
    )
    ways |= {} if name == "mlp" else {"`vmap(grad)`": partial(plain, params, x)}
    return Check(
        f"`empirical_ntk`, {TITLES[name]}, n = {n:,}",
        partial(ntrf.empirical_ntk, ntrf.as_model(apply_fn, params), x),
        " or ".join(ways),
        list(ways.values()),
        lambda found: typical_gap(found[-4:, -4:], plain(*widened((params, x[-4:])))),
        1e-4,
    )


def pytorch(size: Size) -> Check:
    import torch  # pyright: ignore[reportMissingImports]

    torch.manual_seed(0)
    nn, n, device = torch.nn, size(512, 64, 4), "cuda" if torch.cuda.is_available() else "cpu"
    layers = [
        [nn.Conv2d(a, b, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((1, 32), (32, 64))
    ]
    top = nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)
    module = nn.Sequential(*layers[0], *layers[1], *top).to(device)
    x = torch.tensor(10 * examples(n)[0].reshape(n, 1, 28, 28)).float().to(device)

    def by_jacobians(x: Any) -> Any:
        params = {name: w.detach().to(x) for name, w in module.named_parameters()}
        of_row = torch.func.jacrev(lambda p, row: torch.func.functional_call(module, p, row[None]))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            flat = [j.flatten(1) for j in torch.func.vmap(of_row, (None, 0))(params, x).values()]
        return torch.stack([j @ j.T for j in flat]).sum(0).numpy(force=True) / 10

    return Check(
        f"`empirical_ntk`, CNN in PyTorch on {device}, n = {n:,}",
        partial(ntrf.empirical_ntk, ntrf.as_model(module), x),
        "`torch.func`",
        [partial(by_jacobians, x)],
        lambda found: typical_gap(found[-4:, -4:], by_jacobians(x[-4:].cpu().double())),
        1e-4,
    )


CHECKS: dict[str, Callable[[Size], Check]] = {
    **{f"analytic-{dtype}": partial(analytic, dtype) for dtype in ("float32", "float64")},
    **{f"stax-{n}": partial(architecture, n) for n in ("pooled", "myrtle", "flattened", "dense")},
    "empirical": empirical,
    **{f"model-{name}": partial(own_model, name) for name in TITLES},
    "pytorch": pytorch,
}
