"""Small JAX models. Each entry gives (apply_fn, params, x, whether every matrix has factors)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ntrf_jax as ntrf

N = 5
ZOO = {}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def tokens(length, words, seed=0):
    return np.random.default_rng(seed).integers(words, size=(N, length), dtype=np.int32)


def variables_of(module, x, seed=0):
    """Random weights, since zeros and ones would hide mistakes."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    leaves, structure = jax.tree.flatten(shapes)
    scales = [max(1, leaf.size // leaf.shape[-1]) ** -0.5 for leaf in leaves]
    drawn = [
        s * normal(*a.shape, seed=seed + i)
        for i, (a, s) in enumerate(zip(leaves, scales, strict=True))
    ]
    return jax.tree.unflatten(structure, drawn)


def entry(function):
    ZOO[function.__name__] = function
    return function


def linen(x, factored=True):
    """Register a function of x that is written with linen layers."""

    def register(body):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                return body(x)

        ZOO[body.__name__] = lambda: (Net().apply, variables_of(Net(), x), x, factored)

    return register


@linen(normal(N, 6))
def mlp(x):
    return nn.Dense(3)(nn.LayerNorm()(nn.relu(nn.Dense(9)(x))))


@linen(normal(N, 7, 6, 2))
def cnn(x):
    x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
    x = nn.max_pool(nn.Conv(4, (2, 2), padding="CIRCULAR")(x), (3, 3), (2, 2), "SAME")
    return nn.Dense(2)(x.reshape(len(x), -1))


@linen(normal(N, 3, 3, 24))
def wide_convolutions(x):
    x = nn.gelu(nn.Conv(24, (3, 3), strides=2)(x))
    return nn.Conv(48, (2, 3), kernel_dilation=(2, 1), feature_group_count=2)(x)[:, 0, 0, :2]


@linen(normal(N, 2, 9, 4))
def depthwise_video(x):
    x = nn.Conv(8, (3,), strides=2, feature_group_count=4, padding=((2, 0),))(x)
    return jnp.tanh(nn.Conv(3, (2,), input_dilation=2, padding=((1, -1),))(x)).mean(axis=(1, 2))


@linen(normal(N, 3, 3, 2))
def transposed_convolution(x):
    return jnp.sin(nn.GroupNorm(2)(nn.ConvTranspose(4, (3, 3), strides=(2, 2))(x))).mean(
        axis=(1, 2)
    )


@linen(normal(N, 4, 4, 16))
def shared_convolution(x):
    conv = nn.Conv(16, (3, 3))
    return conv(nn.avg_pool(jnp.tanh(conv(x)), (2, 2), (2, 2))).sum(axis=(1, 2))[:, :2]


@linen((tokens(4, 50), np.tri(N, 4, dtype=bool)))
def transformer(inputs):
    ids, mask = inputs
    x = nn.Embed(50, 24)(ids) + nn.Embed(4, 24)(jnp.arange(4)[None])
    x = x + nn.MultiHeadDotProductAttention(2)(nn.RMSNorm()(x), mask=mask[:, None, None])
    return nn.Dense(2)((x * mask[..., None]).sum(axis=1))


@linen(tokens(3, 40))
def tied_embedding(ids):
    table = nn.Embed(40, 16)
    return table.attend(jnp.tanh(table(ids)).cumsum(axis=1))[:, -1, ::15]


@linen(tokens(9, 32))
def long_sequences(ids):
    return jnp.sin(nn.Embed(32, 6)(ids).cumsum(axis=1))[:, -1, :2]


@linen(normal(N, 3, 12))
def shared_dense(x):
    dense = nn.Dense(12)
    return dense(jnp.tanh(dense(x)).mean(axis=1))[:, :2]


@linen(normal(N, 4, 3), factored=False)
def gru_and_lstm(x):
    return nn.Dense(2)(nn.RNN(nn.OptimizedLSTMCell(4))(nn.RNN(nn.GRUCell(3))(x))[:, -1])


@entry
def sliced():
    return lambda w, x: (x @ w)[:, 0], normal(2, 2), np.eye(2, dtype=np.float32), True


@entry
def autoencoder():
    return lambda w, x: (jnp.tanh(x @ w) @ w.T)[:, :3], normal(20, 16) / 4, normal(N, 20), True


@entry
def out_of_range_tokens():
    def apply(p, ids):
        filled = jnp.take(p["a"], ids, axis=0, fill_value=0)
        return jnp.sin(
            filled + jnp.take(p["b"].T, ids, axis=0, mode="clip") + 2 * p["a"][ids % 30]
        ).sum(1)

    return apply, {"a": normal(30, 2), "b": normal(2, 30)}, tokens(3, 50) - 5, True


@entry
def einsums():
    def apply(p, x):
        x = (
            jnp.tanh(jnp.einsum("hio,nthi->ntho", p["heads"], x["x"]) / 3)
            * x["gain"][:, None, None, None]
        )
        q, k = jnp.split(p["packed"] * p["temperature"], 2, axis=2)
        return jnp.einsum("ntho,hod,nsab,abd->n", x, q, x, k) / 30

    params = {"heads": normal(2, 9, 10), "packed": normal(2, 10, 8), "temperature": 0.5}
    return apply, params, {"x": normal(N, 2, 2, 9), "gain": normal(N)}, True


@entry
def overlapping_uses():
    def apply(w, x):
        return (
            jnp.sin(x @ w[:, :3]).sum(1) * (x @ w[:, 2:]).sum(1)
            + (x @ (w / jnp.linalg.norm(w)))[:, 0]
        )

    return apply, normal(4, 5), normal(N, 4), False


@entry
def low_rank_adapter():
    def apply(p, x):
        x = jnp.tanh(x @ lax.stop_gradient(p["w"]) + x @ p["a"] @ p["b"])
        return x @ (p["w"] + p["c"] @ p["d"])[:, :2]

    shapes = {"w": (6, 6), "a": (6, 2), "b": (2, 6), "c": (6, 1), "d": (1, 6)}
    return apply, {k: normal(*s, seed=ord(k)) / 2 for k, s in shapes.items()}, normal(N, 6), False


@jax.custom_vjp
def doubled_backward(w, x):
    return x @ w


doubled_backward.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (2 * r[1].T @ g, g @ r[0].T))


@entry
def custom_rules_and_control_flow():
    def apply(p, x):
        x = jax.checkpoint(lambda x: jnp.tanh(x @ p[0]))(x)
        x = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), doubled_backward(p[1], x), p[2])[0]
        x = jax.vmap(lambda h: lax.cond(h[0] > 0, lambda: h * p[3], lambda: -h))(x)
        return jnp.abs(jnp.fft.rfft(x)) ** 2

    return apply, [normal(3, 4), normal(4, 4), normal(2, 4, 4), normal(4)], normal(N, 3), False


@entry
def second_derivative():
    def apply(p, x):
        def compute_u(row):
            return jnp.tanh(row @ p["hidden"]) @ p["top"]

        return jax.vmap(lambda row: jax.hessian(compute_u)(row)[0, 0] + compute_u(row))(x)

    return apply, {"hidden": normal(2, 6), "top": normal(6)}, normal(N, 2), True


@entry
def stax_network():
    stax = ntrf.load_neural_tangents().stax
    init, apply, _ = stax.serial(stax.Dense(7, 1.5, 0.3), stax.Erf(), stax.Dense(2, 1.2, 0.1))
    return (
        jax.numpy_rank_promotion("allow")(apply),
        init(jax.random.key(0), (1, 4))[1],
        normal(N, 4),
        True,
    )


@entry
def paper_network():
    return ntrf.forward, ntrf.init_params(jax.random.key(0), 4, 8, 3), normal(N, 4), True


def random_network(seed):
    """Return a linen stack of randomly chosen layers, and images for it."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def convolution():
        options = {
            "kernel_size": (pick(1, 2, 3), pick(1, 2, 3)),
            "strides": (pick(1, 2), pick(1, 1, 3)),
            "kernel_dilation": pick(1, 1, 2),
            "feature_group_count": pick(1, 1, 2),
            "use_bias": pick(True, False),
        }
        return functools.partial(nn.Conv, pick(4, 32), **options)

    def twice(make):
        def layer(x):
            x = nn.Dense(4)(x)
            shared = make(4)
            return shared(x + jnp.tanh(shared(x)))

        return lambda: layer

    choices = (
        convolution,
        convolution,
        lambda: functools.partial(nn.Dense, pick(4, 32), use_bias=pick(True, False)),
        lambda: pick(nn.LayerNorm, functools.partial(nn.GroupNorm, 1)),
        lambda: functools.partial(nn.MultiHeadDotProductAttention, 2),
        lambda: twice(pick(nn.Dense, functools.partial(nn.Conv, kernel_size=(2, 2)))),
        lambda: lambda: functools.partial(nn.max_pool, window_shape=(2, 3), padding="SAME"),
    )
    layers = [(pick(*choices)(), pick(nn.relu, jnp.tanh, nn.gelu)) for _ in range(3)]
    outputs, pooled = pick(1, 3), pick(True, False)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for make, activation in layers:
                x = activation(make()(x))
            return nn.Dense(outputs)(x.mean(axis=(1, 2)) if pooled else x.reshape(len(x), -1))

    return Net(), normal(N, pick(2, 5), pick(1, 4), pick(4, 32), seed=seed)
