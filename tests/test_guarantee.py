import itertools

import jax
import numpy as np
import optax
import pytest
from oracles import coin_flips, sphere

import ntrf_jax as ntrf
from ntrf_jax.bounds import order

KEY = jax.random.key(0)


def margins(mistakes, n):
    return np.where(np.arange(n) < np.asarray(mistakes)[..., None], -1.0, 1.0)


def bound_margins(values, **options):
    return ntrf.online_guarantee(values, independent_rows=True, **options)


def test_reference_value_and_the_papers_form():
    guarantee = bound_margins(margins(419, 11982))
    assert guarantee.bound == pytest.approx(0.041, abs=5e-4)
    assert guarantee.paper_bound == pytest.approx(0.05733, abs=1e-5)
    assert "expected over the draw" in str(guarantee)


def test_comparing_runs_divides_delta():
    together = bound_margins(margins([30] * 5, 1000))
    np.testing.assert_allclose(together.bound, bound_margins(margins(30, 1000), delta=0.01).bound)
    with pytest.raises(ValueError, match="runs"):
        bound_margins(margins([30] * 5, 1000), runs=2)


def test_withheld_for_fitted_steps():
    guarantee = bound_margins(margins(30, 1000), fitted_on_training=True)
    assert (guarantee.bound, guarantee.paper_bound) == (None, None)
    assert "fitted on the training rows" in str(guarantee)


@pytest.mark.parametrize("learner", ["rare", "even", "reacting", "quitting"])
def test_coverage_by_simulation(learner):
    n, trials, random = 300, 4000, np.random.default_rng(0)
    limits = np.array([bound_margins(margins(k, n)).bound for k in range(n + 1)])
    mistakes, total_risk = np.zeros(trials, int), np.zeros(trials)
    for i in range(n):
        risk = {
            "rare": 0.02,
            "even": 0.5,
            "reacting": np.where(mistakes < 0.2 * i, 0.5, 0.05),
            # The worst case: take risks until the bound is beaten, and none from then on.
            "quitting": np.where(total_risk / n > limits[mistakes], 0, 0.3),
        }[learner]
        total_risk += risk
        mistakes += random.random(trials) < risk
    assert np.mean(total_risk / n > limits[mistakes]) <= 0.05


@pytest.mark.slow
def test_sorted_rows_get_no_guarantee_from_any_trainer(digits):
    x, y, params = digits.x[::2], digits.y[::2], ntrf.init_params(KEY, 784, 8, 2)
    orders = np.array([np.random.default_rng(0).permutation(500), np.arange(500)])
    both = jax.vmap(lambda x, y: ntrf.sgd(KEY, params, x, y, step_size=0.3))(x[orders], y[orders])

    def others(shuffle):
        yield ntrf.train(KEY, params, x, y, optimizer=optax.sgd(0.3), batch_size=7, shuffle=shuffle)
        yield ntrf.sgd_sweep([0, 1], 0.3, x, y, width=8, depth=2, model="ntrf", shuffle=shuffle)

    for run in (both, *others(False)):
        guarantee = ntrf.online_guarantee(run)
        assert (guarantee.bound, guarantee.paper_bound) == (None, None)
        assert "not in random order (the labels form 2 runs" in str(guarantee)
    for run in (jax.tree.map(lambda part: part[0], both), *others(True)):
        assert ntrf.online_guarantee(run).withheld is None
    assert ntrf.online_guarantee(both.margins[1], labels=y).bound is None
    assert "assumes that the rows were in random order" in str(bound_margins(both.margins))


def test_rows_sorted_by_a_feature_get_no_guarantee():
    x = sphere(0, 600, 3)
    x = x[np.argsort(x[:, 0])]
    y = np.sign(x[:, 0] * x[:, 1])
    assert order.order_fault(y) is None
    run = ntrf.sgd(KEY, ntrf.init_params(KEY, 3, 8, 2), x, y, step_size=0.1)
    assert "resembles the next" in ntrf.online_guarantee(run).withheld


@pytest.mark.parametrize(
    "labels",
    [
        np.repeat([1, -1], 10),
        np.repeat(coin_flips(0, 200), 3),
        np.r_[coin_flips(0, 5000), np.ones(60), coin_flips(1, 5000)],
        np.r_[np.ones(995), -np.ones(5)],
        np.sign(np.random.default_rng(0).normal(np.linspace(-0.3, 0.3, 2000))),
        np.tile([1, -1], 50),
        np.ones(100),
    ],
    ids=["tiny", "tripled", "block", "rare", "drifting", "alternating", "one label"],
)
def test_patterns_in_the_labels_are_seen(labels):
    assert order.order_fault(labels)


@pytest.mark.parametrize(("n", "k"), [(14, 7), (17, 3), (40, 2)])
def test_false_alarms_over_all_orders(n, k, monkeypatch):
    monkeypatch.setattr(order, "FALSE_ALARMS", 0.2)  # large enough for so few rows to reach it
    streams = np.array([np.isin(range(n), at) for at in itertools.combinations(range(n), k)])
    counts = np.bincount(1 + np.diff(streams).sum(axis=1), minlength=2 * k + 2)
    np.testing.assert_allclose(order._run_chances(k, n - k), counts / len(streams), atol=1e-12)
    assert 0 < np.mean([bool(order.order_fault(labels)) for labels in streams]) <= 0.15


@pytest.mark.parametrize("class_count", [5, 10])
def test_classes_that_take_turns_are_seen(class_count):
    random, cycle = np.random.default_rng(0), np.arange(class_count)
    assert (
        "not in random order"
        in bound_margins(np.ones(1000), labels=np.resize(cycle, 1000)).withheld
    )
    assert order.order_fault(np.concatenate([random.permutation(cycle) for _ in range(200)]))
    assert not any(order.order_fault(random.integers(class_count, size=1000)) for _ in range(20))


def test_bare_margins_need_a_statement():
    assert "independent_rows=True" in ntrf.online_guarantee(margins(30, 1000)).withheld
    assert "cannot be detected" in str(bound_margins(margins(30, 1000)))


def test_repeated_rows_and_a_trained_start_get_no_guarantee():
    x, y, random = sphere(0, 400, 50), coin_flips(0, 400), np.random.default_rng(0)
    params = start = ntrf.init_params(KEY, 50, 64, 2)

    def run_sgd(params, indices, noise=0):
        rows = x[indices] + noise * random.normal(size=x.shape)
        return ntrf.sgd(KEY, params, rows, y[indices], step_size=1 / 64)

    for epoch in range(8):
        run = run_sgd(params, random.permutation(400))
        params, reason = run.last, ntrf.online_guarantee(run).withheld
        assert "already knows these labels" in reason if epoch else reason is None
    assert ntrf.online_guarantee(run, fitted_on_training=False).bound < 0.5
    draws = random.integers(100, size=400)
    sweep = ntrf.sgd_sweep([0], 0.01, x[draws], y[draws], width=8, depth=2)
    for run in (run_sgd(start, draws), run_sgd(start, draws, 1e-4), sweep):
        assert "of 400 rows repeat another" in ntrf.online_guarantee(run).withheld
        assert ntrf.online_guarantee(run, independent_rows=True).withheld is None
    run = run_sgd(start, np.r_[:398, 7, 200])
    mistake_count = np.sum(run.margins <= 0) + 2
    expected = bound_margins(margins(mistake_count, 400)).bound
    assert ntrf.online_guarantee(run).bound == pytest.approx(expected)
