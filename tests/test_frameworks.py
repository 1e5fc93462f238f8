import collections

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from oracles import all_pairs, assert_same_kernel, mean_kernel, weight_jacobians
from zoo import ZOO, N, normal, tokens

import ntrf_jax as ntrf

KEY, X = jax.random.key(0), normal(N, 3)


def expected_kernel(apply_fn, params, x):
    return mean_kernel(all_pairs(weight_jacobians(apply_fn, params, x)))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, normalize_batch=False, drop=False):
        x = nn.BatchNorm(use_running_average=not normalize_batch)(nn.Dense(4)(x))
        return nn.Dense(2, kernel_init=nn.zeros)(
            nn.Dropout(0.5, deterministic=not drop)(nn.tanh(x))
        )


VARIABLES = Normed().init(KEY, X)


def test_running_statistics_are_not_weights():
    variables = jax.tree.map(lambda a: a + np.abs(normal(*a.shape)), VARIABLES)
    expected = mean_kernel(all_pairs(weight_jacobians(Normed().apply, variables, X)["params"]))
    for function in (Normed(), Normed().apply, lambda v, x: Normed().apply(v, x)):
        model = ntrf.as_model(function, variables)
        assert model.groups == ("BatchNorm_0", "Dense_0", "Dense_1")
        assert_same_kernel(ntrf.empirical_ntk(model, X), expected)


MIXING = {
    "batch norm": lambda v, x: Normed().apply(v, x, True, mutable=["batch_stats"])[0],
    "immutable batch norm": lambda v, x: Normed().apply(v, x, True),
    "fixed dropout": lambda v, x: Normed().apply(v, x, drop=True, rngs={"dropout": KEY}),
    "keyless dropout": lambda v, x: Normed().apply(v, x, drop=True),
    "softmax over rows": lambda v, x: Normed().apply(v, nn.softmax(x, axis=0)),
    "a wrong reshape": lambda v, x: Normed().apply(v, x.reshape(3, -1).T),
    "noise from the host": lambda v, x: Normed().apply(v, x + normal(*x.shape)),
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_random_or_mixing_models_are_refused(name, transform):
    """One row and a last layer of zeros would hide it from a plain comparison."""
    with pytest.raises(ValueError, match=r"not independent.*evaluation mode"):
        transform(lambda v, x: ntrf.model_ntk(MIXING[name], v, x))(VARIABLES, X[:1])


@pytest.mark.parametrize(
    ("apply_fn", "params", "x", "message"),
    [
        (lambda w, x: abs(x @ w) ** 2, np.array([1 + 1j, 2 - 1j]), np.eye(2), "is complex"),
        (lambda w, x: (x @ w).sum(), np.ones(3), X, "rows on the first axis"),
        (lambda w, x: (x @ w).T, np.ones((3, 2)), X, "rows on the first axis"),
        (lambda w, x: (x @ w).argmax(1), np.ones((3, 2)), X, "real numbers"),
        (lambda w, x: (x @ w, x), np.ones(3), X, "one array"),
        (lambda w, x: x, np.ones(3), X, "do not depend"),
        (lambda w, x: x @ w, np.ones(3, int), X, "no floating-point weights"),
        (lambda w, x: x[0] @ w, np.ones(3), (X, X[:2]), r"x1\[1\] has shape \(2, 3\)"),
        (lambda w, x: x @ w, np.ones(3), X[:0], "same rows"),
        (lambda w, x: x @ w, np.ones(3), ["a", "b"], "must hold numbers"),
    ],
)
def test_bad_models_and_inputs_name_the_cause(apply_fn, params, x, message):
    with pytest.raises(ValueError, match=message):
        ntrf.model_ntk(apply_fn, params, x)


Pair = collections.namedtuple("Pair", "x mask")
MASK = X > 0


@pytest.mark.parametrize(
    ("x", "read"),
    [
        ((X, MASK * np.float32(1)), lambda x: x[0] * x[1]),
        ([X, MASK], lambda x: x[0] * x[1]),
        (Pair(X, MASK), lambda x: x.x * x.mask),
        (
            {"x": X.tolist(), "more": {"mask": MASK, "none": None}},
            lambda x: x["x"] * x["more"]["mask"],
        ),
        (list(X * MASK), lambda x: x),
        (pd.DataFrame(X * MASK), lambda x: x),
    ],
    ids=["tuple", "list", "named", "nested", "list of rows", "frame"],
)
def test_inputs_are_any_pytree_of_rows(x, read):
    kernel = ntrf.model_ntk(lambda w, x: read(x) @ w, jnp.ones(3), x)
    assert_same_kernel(kernel, (X * MASK) @ (X * MASK).T)


@pytest.mark.slow
def test_trainable_and_groups_choose_by_name():
    apply_fn, params, x, _ = ZOO["transformer"]()
    found = weight_jacobians(apply_fn, params, x)["params"]
    attention = found["MultiHeadDotProductAttention_0"]
    for trainable, part in [
        ("Embed_*", [found["Embed_0"], found["Embed_1"]]),
        (["query.kernel", "Dense_0"], [attention["query"]["kernel"], found["Dense_0"]]),
        (lambda name: name.endswith("scale"), found["RMSNorm_0"]),
    ]:
        model = ntrf.as_model(apply_fn, params, trainable=trainable)
        assert_same_kernel(ntrf.empirical_ntk(model, x), mean_kernel(all_pairs(part)))
    groups = {"attention": "MultiHeadDotProductAttention_0", "offset": "Dense_0/bias"}
    model = ntrf.as_model(apply_fn, params, groups=groups)
    assert model.groups == ("attention", "offset", "Dense_0", "Embed_0", "Embed_1", "RMSNorm_0")
    parts = attention, *(found["Dense_0"][name] for name in ("bias", "kernel")), found["Embed_0"]
    for kernel, part in zip(ntrf.layer_ntks(model, x), parts, strict=False):
        assert_same_kernel(kernel, mean_kernel(all_pairs(part)))
    with pytest.raises(ValueError, match=r"no weight matches 'Dense_7'.*Dense_0/bias"):
        ntrf.as_model(apply_fn, params, trainable="Dense_7")
    with pytest.raises(ValueError, match="in two groups"):
        ntrf.as_model(apply_fn, params, groups={"a": "bias", "b": "Dense_0"})


W, B = np.ones((2, 2)), np.ones(2)


@pytest.mark.parametrize(
    ("params", "groups"),
    [
        ([(W, B[None]), (), (W, B[None])], ("0", "2")),
        ([W, B, W, B], ("0", "2")),
        ({"W1": W, "b1": B, "W2": W, "b2": B}, ("W1", "W2")),
        ({"layers": [W, W], "head": {"w": W, "b": B}}, ("head", "layers/0", "layers/1")),
        ({"cell": {"w_in": W, "w_hidden": W}}, ("cell",)),
    ],
)
def test_a_layers_weight_and_bias_are_one_group(params, groups):
    assert ntrf.as_model(lambda p, x: x, params).groups == groups


class Encoder(eqx.Module):
    table: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    conv: eqx.nn.Conv1d
    dropout: eqx.nn.Dropout
    head: eqx.nn.MLP

    def __call__(self, ids, gain):
        x = jax.vmap(self.table)(ids)
        return gain * self.head(self.dropout(self.conv(self.attention(x, x, x).T)).mean(axis=1))


@jax.numpy_rank_promotion("allow")
def test_an_equinox_module_takes_one_example_at_a_time():
    module = Encoder(
        eqx.nn.Embedding(20, 8, key=KEY),
        eqx.nn.MultiheadAttention(2, 8, key=KEY),
        eqx.nn.Conv1d(8, 4, 2, key=KEY),
        eqx.nn.Dropout(0.5),
        eqx.nn.MLP(4, 2, 5, 1, key=KEY),
    )
    x = {"ids": tokens(3, 20), "gain": normal(N)}
    with pytest.raises(ValueError, match="inference_mode"):
        ntrf.empirical_ntk(ntrf.as_model(module), x)
    module = eqx.nn.inference_mode(module)
    params, rest = eqx.partition(module, eqx.is_array)
    expected = expected_kernel(lambda p, x: jax.vmap(eqx.combine(p, rest))(**x), params, x)
    model = ntrf.as_model(module)
    assert_same_kernel(ntrf.empirical_ntk(model, x), expected)
    assert model.groups[-3:] == ("conv", "head/layers/0", "head/layers/1")
    assert all(model.arrays[i].size <= 4 for i, _ in model.derivative(x).backward.plan.general)


@jax.numpy_rank_promotion("allow")
def test_an_nnx_module_with_tied_weights_and_statistics():
    rngs = nnx.Rngs(0)
    shared = nnx.Linear(3, 3, rngs=rngs)
    module = nnx.Sequential(
        shared, nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.tanh, shared
    )
    with pytest.raises(ValueError, match=r"module\.eval\(\)"):
        ntrf.empirical_ntk(ntrf.as_model(module), X)
    module.eval()
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    expected = expected_kernel(lambda p, x: nnx.merge(graph, p, rest)(x), params, X)
    model = ntrf.as_model(module)
    shared.kernel[...] *= 2
    assert model.groups == ("layers/0", "layers/1")
    assert_same_kernel(ntrf.empirical_ntk(model, X), expected)
    moved = ntrf.empirical_ntk(model.with_weights(module), X)
    assert_same_kernel(
        moved,
        expected_kernel(lambda p, x: nnx.merge(graph, p, rest)(x), nnx.state(module, nnx.Param), X),
    )
