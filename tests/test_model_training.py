import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import assert_trees_close
from zoo import ZOO, normal

import ntrf_jax as ntrf
from ntrf_jax.training import model_pass

KEY = jax.random.key(1)
N = 23


def example(name, n=N, seed=0):
    """A model of the zoo with n rows, its outputs as a matrix, and labels."""
    apply_fn, params, x, _ = ZOO[name]()
    random = np.random.default_rng(seed)

    def more(leaf):
        rows = leaf[random.integers(len(leaf), size=n)]
        return rows + normal(*rows.shape, seed=seed) if leaf.dtype.kind == "f" else rows

    def outputs(params, x):
        with jax.numpy_rank_promotion("allow"):
            return apply_fn(params, x).reshape(len(jax.tree.leaves(x)[0]), -1)

    x = jax.tree.map(more, x)
    k = jax.eval_shape(outputs, params, x).shape[1]
    return outputs, params, x, random.integers(k, size=n) if k > 1 else random.choice([-1, 1], n)


def linearization(outputs, params):
    def linearized(moved, x):
        return sum(jax.jvp(lambda p: outputs(p, x), [params], [optax.tree.sub(moved, params)]))

    return linearized


def losses_and_margins(logits, y):
    if logits.shape[1] == 1:
        return jnp.logaddexp(0, -y * logits[:, 0]), y * logits[:, 0]
    own = jax.nn.one_hot(y, logits.shape[1], dtype=bool)
    lead = logits.sum(axis=1, where=own) - logits.max(axis=1, where=~own, initial=-np.inf)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y), lead


def plain_loop(outputs, params, x, y, optimizer, size=1):
    """Every iterate and margin, by autodiff."""

    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            losses, margins = losses_and_margins(outputs(params, x), y)
            return losses.mean(), margins

        gradient, margins = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, margins

    iterates, margins, state = [params], [], optimizer.init(params)
    for i in range(0, len(y), size):
        batch = jax.tree.map(lambda a, i=i: a[i : i + size], (x, y))
        params, state, found = step(params, state, *batch)
        iterates, margins = [*iterates, params], [*margins, *found.tolist()]
    return iterates, np.array(margins)


@pytest.mark.parametrize(
    ("name", "linearized", "block"),
    [("mlp", True, 1), ("mlp", True, 8), ("mlp", False, 1), ("cnn", True, 8), ("cnn", False, 1)],
)
@pytest.mark.slow
def test_one_pass_gives_the_iterates_of_autodiff(name, linearized, block, monkeypatch):
    monkeypatch.setattr(model_pass, "block_size", lambda *_: block)
    outputs, params, x, y = example(name)
    test_x, test_y = example(name, 4, seed=1)[2:]
    model, learn = ntrf.as_model(outputs, params), ntrf.ntrf_sgd if linearized else ntrf.sgd
    run = learn(KEY, model, x, y, step_size=0.05, held_out=(test_x, test_y))
    function = linearization(outputs, params) if linearized else outputs
    iterates, margins = plain_loop(function, params, x, y, optax.sgd(0.05))
    np.testing.assert_allclose(run.margins, margins, atol=2e-4)
    assert run.drawn_index % 8 > 0
    assert_trees_close((run.drawn, run.last), (iterates[run.drawn_index], iterates[-1]), 1e-4)
    assert jax.tree.structure(run.last) == jax.tree.structure(params)
    tested = jax.jit(lambda p: losses_and_margins(function(p, test_x), test_y)[1] <= 0)
    assert float(run.held_out_error) == pytest.approx(np.mean([tested(p) for p in iterates[:-1]]))
    delta = ntrf.displacement(model, run.last)
    assert run.distances.shape == (len(model.groups),)
    np.testing.assert_allclose(np.linalg.norm(run.distances), optax.tree.norm(delta), rtol=1e-5)
    expected = linearization(outputs, params)(run.last, x)
    np.testing.assert_allclose(ntrf.ntrf_forward(model, delta, x), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["network", "ntrf"])
def test_train_follows_optax_on_the_users_own_tree(kind):
    outputs, params, x, y = example("mlp")
    decayed = jax.tree.map(lambda w: w.ndim > 1, params)
    optimizer = optax.chain(optax.add_decayed_weights(0.1, decayed), optax.sgd(0.1, momentum=0.9))
    model = ntrf.as_model(outputs, params)
    run = ntrf.train(KEY, model, x, y, optimizer=optimizer, model=kind, batch_size=5)
    function = linearization(outputs, params) if kind == "ntrf" else outputs
    iterates, margins = plain_loop(function, params, x, y, optimizer, 5)
    np.testing.assert_allclose(run.margins, margins, atol=1e-4)
    assert_trees_close((run.drawn, run.last), (iterates[run.drawn_index // 5], iterates[-1]), 1e-5)


def two_weights():
    params = {"a": normal(3, 4), "b": normal(4)}
    model = ntrf.as_model(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], params, trainable="a")
    x = normal(N, 3)
    return model, params, x, np.sign(x[:, 0])


def test_frozen_weights_stay_and_a_change_to_them_is_refused():
    model, params, x, y = two_weights()
    run = ntrf.train(KEY, model, x, y, optimizer=optax.adamw(0.1, weight_decay=0.5))
    assert (run.last["b"] == params["b"]).all()
    assert (run.last["a"] != params["a"]).all()
    plain = np.tanh(x @ params["a"]) @ params["b"]
    unmoved = ntrf.ntrf_forward(model, {"a": None, "b": None}, x)
    np.testing.assert_allclose(unmoved, plain, atol=1e-5)
    with pytest.raises(ValueError, match=r"holds .?b.? fixed"):
        ntrf.ntrf_forward(model, params, x)
    with pytest.raises(ValueError, match=r"holds .?b.? fixed"):
        ntrf.displacement(model, params | {"b": 2 * params["b"]})
    with pytest.raises(ValueError, match="shape"):
        ntrf.ntrf_forward(model, {"a": np.ones(4), "b": None}, x)


def test_a_model_trains_under_vmap_and_its_linearization_has_a_gradient():
    model, params, x, y = two_weights()
    steps = jnp.array([0.01, 0.3])
    runs = jax.vmap(lambda step: ntrf.ntrf_sgd(KEY, model, x, y, step_size=step))(steps)
    alone = ntrf.ntrf_sgd(KEY, model, x, y, step_size=0.3)
    np.testing.assert_allclose(runs.margins[1], alone.margins, atol=1e-5)
    found = jax.grad(lambda a: ntrf.ntrf_forward(model, {"a": a, "b": None}, x).sum())(params["a"])
    expected = jax.grad(lambda a: (jnp.tanh(x @ a) @ params["b"]).sum())(params["a"])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("wrong", [-1, 3, 0.5, np.nan])
def test_a_label_that_is_no_class_is_refused_with_its_row(wrong):
    outputs, params, x, y = example("mlp")
    y = np.where(np.arange(N) == 7, wrong, y)
    with pytest.raises(ValueError, match=r"3 outputs.*\b7\b"):
        ntrf.ntrf_sgd(KEY, ntrf.as_model(outputs, params), x, y, step_size=0.1)


def test_the_guarantee_takes_classes_and_sees_their_order():
    random = np.random.default_rng(0)
    y = random.integers(4, size=2000)
    x = (3 * np.eye(4)[y] + random.normal(size=(2000, 4))).astype(np.float32)
    model = ntrf.as_model(lambda w, x: x @ w, np.zeros((4, 4), np.float32))
    run = ntrf.ntrf_sgd(KEY, model, x, y, step_size=0.1)
    best = np.mean(x.argmax(axis=1) != y)
    assert best < ntrf.online_guarantee(run).bound < best + 0.05
    # The first class is spread evenly, so only the order among the others is at fault.
    y[y > 0] = np.sort(y[y > 0])
    assert "not in random order" in ntrf.online_guarantee(run.margins, labels=y).withheld
