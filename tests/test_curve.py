import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracles import sphere
from scipy.stats import binom, norm

import ntrf_jax as ntrf
from ntrf_jax.cli.main import main
from ntrf_jax.learning import prefixes
from ntrf_jax.learning.targets import Targets


def paper_kernel(a, b=None):
    with jax.enable_x64(True):
        return np.asarray(ntrf.analytic_ntk(a, b, depth=5))


def refitted(kernel, cross, targets, ridge):
    """Kernel ridge regression around the mean, with an absolute ridge."""
    mean = targets.mean(axis=0)
    return mean + cross @ np.linalg.solve(kernel + ridge * np.eye(len(kernel)), targets - mean)


def noisy_classes(n, count=3, seed=0):
    x = sphere(seed, n, 6)
    noise = np.random.default_rng(seed).normal(size=(n, count))
    return x, (x[:, :count] + 0.2 * noise).argmax(axis=1)


@pytest.mark.parametrize("targets", ["classes", "real"])
def test_every_prefix_equals_a_refit(targets):
    (x, y), (test_x, test_y) = noisy_classes(60), noisy_classes(25, seed=1)
    x[7], x[8], y[7], y[8] = x[0], x[0], y[0], (y[0] + 1) % 3
    columns, wanted = np.eye(3)[y], np.eye(3)[test_y]
    if targets == "real":
        y, test_y = columns, wanted = 1e3 + np.sin(3 * x[:, :2]), 1e3 + np.sin(3 * test_x[:, :2])
    curve = ntrf.learning_curve(
        x, y, test=(test_x, test_y), preprocessing="none", ridge=0.01, groups=False
    )
    x, columns = x[curve.order], columns[curve.order]
    kernel, cross = paper_kernel(x), paper_kernel(test_x, x)

    def errors(scores, truth):
        if targets == "real":
            return np.mean((scores - truth) ** 2, axis=1)
        return np.sum(scores * truth, axis=1) <= np.max(scores - 9 * truth, axis=1) + 1e-9

    for size in range(1, 61):
        own, ridge = kernel[:size, :size], 0.01 * kernel[0, 0]
        scores = refitted(own, np.r_[cross, kernel[size:]][:, :size], columns[:size], ridge)
        found = errors(scores, np.r_[wanted, columns[size:]])
        assert curve.test_errors[size - 1] == pytest.approx(found[:25].mean(), rel=1e-6)
        np.testing.assert_allclose(curve.online_errors[size : size + 1], found[25:26], rtol=1e-5)
        v = columns[:size] if targets == "real" else 2 * columns[:size] - 1
        form = np.mean(v * np.linalg.solve(own + ridge * np.eye(size), v))
        assert curve.complexity[size - 1] == pytest.approx(form**0.5, rel=1e-7)
    assert (curve.guarantee is None) == (curve.hold_out is None) == (targets == "real")


def test_the_hold_out_bound_is_clopper_and_pearsons_for_the_estimator():
    x, y = noisy_classes(600)
    curve = ntrf.learning_curve(x, y, preprocessing="none", delta=0.1)
    fitted, held = np.split(curve.order, [480])
    model = ntrf.NTKClassifier(ridge=curve.ridge, preprocessing="none").fit(x[fitted], y[fitted])
    mistakes = np.sum(model.predict(x[held]) != y[held])
    assert curve.hold_out[:3] == (480, 120, pytest.approx(mistakes / 120))
    assert binom.cdf(mistakes, 120, curve.hold_out.bound) == pytest.approx(0.1)


@pytest.mark.slow
def test_the_bounds_and_the_band_cover_the_true_errors():
    """With a linear kernel on two Gaussians, each prefix's true error has a closed form."""
    n, centre, failures, covered = 96, np.array([0.7, 0.3, 0]), np.zeros(2), []
    for seed in range(150):
        random = np.random.default_rng(seed)
        y = random.choice([-1, 1], n)
        x = y[:, None] * centre + random.normal(size=(n, 3))
        curve = ntrf.learning_curve(x @ x.T, y, kernel="precomputed", delta=0.2, seed=seed)
        x, y, true = x[curve.order], y[curve.order], np.zeros(n)
        ridge = curve.ridge * np.mean(np.sum(x[: n // 2] ** 2, axis=1))
        for i in range(n // 2, n):
            b = y[:i].mean()
            w = np.linalg.solve(x[:i].T @ x[:i] + ridge * np.eye(3), x[:i].T @ (y[:i] - b))
            true[i] = norm.cdf((-w @ centre + np.array([b, -b])) / np.linalg.norm(w)).mean()
        truths = true[n // 2 :].mean(), true[curve.hold_out.size]
        failures += np.greater(truths, (curve.guarantee.bound, curve.hold_out.bound))
        covered.append(curve.lower[-1] <= true[68:].mean() <= curve.upper[-1])
        assert curve.guarantee.bound < truths[0] + 0.5
    assert (failures <= 0.2 * 150).all()
    assert 0.8 <= np.mean(covered) < 1


def table(n, seed=0):
    random = np.random.default_rng(seed)
    size, colour = random.lognormal(size=n), random.choice(["red", "blue", "green"], n)
    y = np.where((np.log(size) > 0) ^ (colour == "red"), "yes", "no")
    size[::17] = np.nan
    return pd.DataFrame({"id": np.arange(n), "size": size, "colour": colour}), y


def test_the_counted_rows_cannot_change_the_ridge_or_the_preprocessing():
    x, y = table(200)
    test_x, test_y = table(50, seed=1)
    first = ntrf.learning_curve(x, y, test=(test_x[["colour", "id", "size"]], test_y), groups=False)
    later = first.order[100:]
    x.loc[later, "size"] *= 1e6
    x.loc[later[:9], "colour"], y[later] = "mauve", y[later][::-1]
    second = ntrf.learning_curve(x, y, test=(test_x, test_y), groups=False)
    assert first.ridge == second.ridge
    np.testing.assert_array_equal(first.test_errors[:100], second.test_errors[:100])
    np.testing.assert_allclose(first.complexity[:100], second.complexity[:100], rtol=1e-9)
    assert first.test_errors[-1] < 0.15 < second.hold_out.error + second.errors[-1]
    assert any("id" in note for note in first.notes)


def test_a_float32_factor_is_kept_only_within_the_tolerance(monkeypatch):
    monkeypatch.setattr(prefixes, "LARGEST_SMALL", 0)
    x = sphere(0, 600, 6)
    y = np.sin(4 * x[:, 0])
    exact, narrow = (ntrf.learning_curve(x, y, ridge=1e-3, tolerance=t) for t in (1e-8, 1e-3))
    gap = np.abs(narrow.online_errors**0.5 - exact.online_errors**0.5).max() / y.std()
    assert exact.rounding < 1e-10 < gap < 4 * narrow.rounding < 4e-3
    np.testing.assert_allclose(narrow.complexity, exact.complexity, rtol=4 * narrow.rounding)
    assert narrow.rounding > 1e-6
    assert ntrf.learning_curve(x, y, ridge=1e-3, tolerance=1e-6).rounding == exact.rounding


def test_a_model_and_its_matrix_give_one_curve_and_rows_without_labels_are_set_aside():
    x, y = noisy_classes(70)
    labels = [None if i == 3 else "abc"[k] for i, k in enumerate(y)]
    model = ntrf.as_model(lambda w, x: jnp.tanh(x @ w).sum(axis=1), sphere(1, 6, 20))
    with jax.enable_x64(True):
        matrix = np.asarray(ntrf.empirical_ntk(model, x))
    own, given = (
        ntrf.learning_curve(a, labels[:50], test=(b, labels[50:]), kernel=kernel)
        for a, b, kernel in [
            (x[:50], x[50:], model),
            (matrix[:50, :50], matrix[50:, :50], "precomputed"),
        ]
    )
    assert sorted(own.order) == [i for i in range(50) if i != 3]
    np.testing.assert_array_equal(own.test_errors, given.test_errors)
    np.testing.assert_allclose(own.complexity, given.complexity, rtol=1e-5)


def test_too_many_rows_are_refused_with_the_number_that_fit(monkeypatch):
    monkeypatch.setenv("NTRF_MEMORY_GB", "1.5")
    with pytest.raises(MemoryError, match=r"Up to \d\d,\d{3} rows fit"):
        ntrf.learning_curve(*noisy_classes(50_000))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.arange(300) % 100, 100),
        (np.arange(300) % 2 + 0.5, 2),
        (np.arange(300) % 7 / 2, None),
        (np.arange(300) ** 2, None),
        ([f"{i},5" for i in range(300)], None),
    ],
)
def test_classes_are_told_from_measurements(y, classes):
    found = Targets.of(y, 300, "auto").classes
    assert (None if found is None else len(found)) == classes


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.r_[np.arange(290) % 20, 20:30], "could be classes or measurements"),
        ([f"{i + 1},500" for i in range(300)], "decimals or thousands"),
        (np.r_[np.arange(299) / 7, np.inf], "infinite.*299"),
        (np.zeros(300), "at least two classes"),
        (np.zeros(299), "300 rows"),
    ],
)
def test_doubtful_targets_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        Targets.of(y, 300, "auto")


@pytest.mark.parametrize("measured", [False, True])
def test_the_command_gives_the_functions_curve(measured, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pairs = [table(120), table(200, seed=1)]
    if measured:
        pairs = [(x, (y == "yes") + x["size"].fillna(1).round(2)) for x, y in pairs]
    for name, (x, y) in zip(("a.csv", "b.csv"), pairs, strict=True):
        x.assign(target=y).to_csv(name, index=False, sep=";", decimal=",")
    assert main(["curve", "a.csv", "--test", "b.csv"]) == 0
    assert ("get no guarantee" if measured else "is at most") in capsys.readouterr().out
    assert (tmp_path / "ntrf-curve-a/curve.png").exists()
    assert main(["curve", "a.csv", "--test", "b.csv", "--json", "--out", "ntrf-curve-a"]) == 0
    record, curve = (
        json.loads(capsys.readouterr().out),
        ntrf.learning_curve(*pairs[0], test=pairs[1]),
    )
    np.testing.assert_allclose(record["test_errors"], curve.test_errors, rtol=1e-6)
    assert record["order"] == (curve.order + 2).tolist()
    assert main(["curve", "a.csv", "--test", "a.csv"]) == 1
    assert "differ in data" in capsys.readouterr().err
