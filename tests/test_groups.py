"""Held-out figures and bounds for rows that come in groups, or are copies of each other."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import coin_flips, recursion, sphere
from scipy.special import rel_entr
from sklearn.datasets import load_diabetes

import ntrf_jax as ntrf
from ntrf_jax.data.copies import find_copies
from ntrf_jax.data.duplicates import Groups, first_equals
from ntrf_jax.data.identifiers import find_identifier

NO_PREPROCESSING = {"preprocessing": "none"}


def build_visits(patient_count=100, visit_count=6, name="patient_id", seed=0, noise=0.3):
    """Similar visits with a coin-flip label per patient, so that the true error is 50%."""
    random, n = np.random.default_rng(seed), patient_count * visit_count
    patients = random.permutation(np.arange(n) % patient_count)
    x = random.normal(size=(patient_count, 8))[patients] + noise * random.normal(size=(n, 8))
    table = pd.DataFrame(x, columns=list("abcdefgh"))
    return table.assign(**{name: 1000 * seed + patients}), coin_flips(seed, patient_count)[patients]


def predict_without_group(kernel, targets, weights, groups, ridge):
    """Refit in NumPy for each group. Return the predictions and the Gaussian-process variances."""
    predictions, variances = np.empty_like(targets), np.empty(len(targets))
    for group in np.unique(groups):
        held, rest = groups == group, groups != group
        system = kernel[np.ix_(rest, rest)] + np.diag(ridge / weights[rest])
        gains = np.linalg.solve(system, kernel[np.ix_(rest, held)]).T
        predictions[held] = gains @ targets[rest]
        variances[held] = np.diag(kernel)[held] - np.sum(gains * kernel[np.ix_(held, rest)], axis=1)
    return predictions, variances


def test_the_error_of_each_ridge_equals_refitting_without_each_group():
    random, x = np.random.default_rng(0), sphere(0, 50, 4)
    x[40:] = x[:10]  # equal rows, in the same group or in another
    groups, weights = random.integers(12, size=50), random.uniform(0.3, 2, 50)
    y = np.sin(3 * x[:, 0]) + 0.1 * random.normal(size=50)
    model = ntrf.NTKRegressor(**NO_PREPROCESSING).fit(x, y, weights, groups=groups)
    y -= np.average(y, weights=weights)
    kernel = recursion(x, x, 5)[0]
    assert len(model.ridge_errors_) > 10
    for ridge, error in model.ridge_errors_.items():
        residuals = y - predict_without_group(kernel, y, weights, groups, 3 * ridge)[0]
        expected = np.average(residuals**2, weights=weights) / np.average(y**2, weights=weights)
        assert error == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
def test_the_audit_holds_out_each_group_whole(route):
    x, groups = sphere(0, 80, 4), np.arange(80) % 10
    y = 1 * (x[:, 0] + 0.5 * np.random.default_rng(0).normal(size=80) > 0)
    result = ntrf.audit(x, y, groups=groups, ridge=0.01, route=route, **NO_PREPROCESSING)
    scores = predict_without_group(recursion(x, x, 5)[0], y - 0.5, np.ones(80), groups, 0.03)[0]
    assert result.leave_one_out_error == pytest.approx(np.mean((scores > 0) != y))
    assert (result.group_count, result.approximate) == (10, route != "dense")


@pytest.mark.parametrize(("n", "group_count"), [(60, 14), (1100, 5)])
def test_the_curve_predicts_each_group_from_the_earlier_ones(n, group_count):
    x, groups = sphere(0, n, 5), np.random.default_rng(0).integers(group_count, size=n)
    y = np.sin(3 * x[:, 0])
    curve = ntrf.learning_curve(x, y, groups=groups, ridge=0.01, **NO_PREPROCESSING)
    x, y, groups = x[curve.order], y[curve.order], groups[curve.order]
    with jax.enable_x64(True):
        kernel = np.asarray(ntrf.analytic_ntk(x, depth=5))
    starts = np.flatnonzero(np.diff(groups)) + 1
    assert len(starts) + 1 == curve.group_count == len(np.unique(groups))
    for start, end in zip(starts, [*starts[1:], n], strict=True):
        mean, system = y[:start].mean(), kernel[:start, :start] + 0.03 * np.eye(start)
        predictions = mean + kernel[start:end, :start] @ np.linalg.solve(system, y[:start] - mean)
        expected = (predictions - y[start:end]) ** 2
        np.testing.assert_allclose(curve.online_errors[start:end], expected, atol=1e-8)


@pytest.mark.parametrize("name", ["patient_id", "Subject ID"])
def test_an_identifier_column_names_the_groups(name):
    x, y = build_visits(name=name)
    curve, audit = ntrf.learning_curve(x, y), ntrf.audit(x, y)
    assert min(curve.guarantee.bound, curve.hold_out.bound) > 0.5
    held = curve.hold_out
    divergence = rel_entr([held.error, 1 - held.error], [held.bound, 1 - held.bound]).sum()
    assert (held.group_count, divergence) == (20, pytest.approx(np.log(20) / 20))
    assert 0.35 < audit.leave_one_out_error < 0.65
    assert audit.shuffled_complexity == pytest.approx(audit.complexity, rel=0.2)
    assert f"{name}: 100 groups, each held out whole, and not a feature" in audit.notes[-1]
    assert ntrf.audit(x, y, groups=False).leave_one_out_error < 0.1


@pytest.mark.slow
def test_estimators_calibrate_on_whole_groups(tmp_path):
    (x, y), (new_x, new_y) = build_visits(), build_visits(seed=1)
    with pytest.warns(UserWarning, match="patient_id: 100 groups"):
        ntrf.NTKClassifier().fit(x, y).save(tmp_path / "model")
    model = ntrf.NTKClassifier.load(tmp_path / "model")
    probabilities = model.predict_proba(new_x)
    assert probabilities.max(axis=1).mean() < 0.65
    np.testing.assert_array_equal(model.predict_proba(new_x.iloc[:, :8]), probabilities)
    regressor = ntrf.NTKRegressor().fit(x, y + x["a"], groups="patient_id")
    means, deviations = regressor.predict(new_x, return_std=True)
    assert np.mean(np.abs(new_y + new_x["a"] - means) <= 1.96 * deviations) > 0.88


@pytest.mark.slow
def test_folds_of_groups_calibrate_a_large_fit():
    (x, y), (new_x, new_y) = build_visits(500), build_visits(300, seed=1)
    model = ntrf.NTKRegressor().fit(x, y + x["a"], groups="patient_id")
    means, deviations = model.predict(new_x, return_std=True)
    assert np.mean(np.abs(new_y + new_x["a"] - means) <= 1.96 * deviations) > 0.92
    assert 0.4 < ntrf.audit(x, y).leave_one_out_error < 0.6


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        *(
            (name, 20, True)
            for name in ("speaker", "userId", "PATIENTID", "subject#", "session_id")
        ),
        *((name, 20, False) for name in ("Store", "category_id", "user_age", "acid", "paid")),
        ("subject", 5, False),
        ("ward_id", 5, False),
        ("patient_id", 100, False),
    ],
)
def test_identifiers_are_told_from_features(name, count, expected):
    table = pd.DataFrame({"x": np.linspace(0, 1, 100), name: np.arange(100) % count})
    assert find_identifier(table, ()) == (1 if expected else None)
    assert find_identifier(table, [name]) is None


def build_copies(kind, x, random):
    """Return each row's original, and the rows."""
    indices = {"resampled": random.integers(len(x), size=4 * len(x))}.get(
        kind, np.arange(4 * len(x)) % len(x)
    )
    rows = x[indices]
    if kind == "rounded":
        rows[len(x) :] = rows[len(x) :].round(4)
    return indices, rows + (kind == "jittered") * 0.01 * random.normal(size=rows.shape)


@pytest.mark.parametrize("kind", ["repeated", "resampled", "rounded", "jittered"])
@pytest.mark.parametrize("dimension", [4, 100])
@pytest.mark.slow
def test_copies_and_near_copies_are_one_group(kind, dimension):
    random = np.random.default_rng(0)
    indices, x = build_copies(kind, random.normal(size=(150, dimension)), random)
    y = coin_flips(0, 150)[indices]
    curve = ntrf.learning_curve(x, y)
    assert curve.group_count == pytest.approx(len(np.unique(indices)), abs=2)
    assert curve.guarantee.bound > 0.5
    assert "copies or near-copies" in curve.notes[-1]
    assert ntrf.audit(x, y).leave_one_out_error > 0.35


@pytest.mark.parametrize("seed", range(12))
def test_independent_rows_form_no_groups(seed):
    random = np.random.default_rng(seed)
    n, dimension = random.integers(30, 900), random.choice([1, 2, 5, 60])
    x = [
        random.normal(size=(n, dimension)),
        random.lognormal(sigma=2, size=(n, dimension)),
        random.integers(3, size=(n, 6)).astype(float),
        np.c_[np.eye(40)[random.integers(40, size=n)], 0.05 * random.normal(size=n)],
    ][seed % 4]
    assert find_copies(x, Groups.of(first_equals(x)), np.sign(x[:, :1] - 0.5), x.T).kind == "rows"


def test_a_table_with_few_distinct_rows_keeps_its_bounds():
    random = np.random.default_rng(0)
    x = random.normal(size=(12, 3))[random.integers(12, size=600)]
    curve = ntrf.learning_curve(x[:400], x[:400, 0] > 0, test=(x[400:], x[400:, 0] > 0))
    assert (curve.group_count, curve.shared_test_rows) == (400, 0)
    assert max(curve.guarantee.bound, curve.hold_out.bound) < 0.05


def test_test_rows_that_training_has_do_not_count():
    x, y = sphere(0, 300, 6), coin_flips(0, 300)
    new = ntrf.learning_curve(x[:200], y[:200], test=(x[200:], y[200:]))
    mixed = ntrf.learning_curve(x[:200], y[:200], test=(np.r_[x[:90].round(5), x[90:]], y))
    assert (mixed.hold_out, mixed.shared_test_rows) == (new.hold_out, 200)
    assert "200 of 300 test rows do not count" in mixed.notes[-1]
    same = ntrf.learning_curve(x[:200], y[:200], test=(x[:200], y[:200]))
    assert (same.test_errors, same.hold_out.size) == (None, 160)
    x, y = build_visits(40)
    curve = ntrf.learning_curve(x[x["patient_id"] < 30], y[x["patient_id"] < 30], test=(x, y))
    assert (curve.shared_test_rows, curve.hold_out.group_count) == (180, 10)


@pytest.mark.parametrize("kind", ["grouped", "repeated", "resampled", "rounded"])
@pytest.mark.slow
def test_the_bounds_cover_the_true_error(kind):
    """Labels are coin flips, so every fit has a true error of one half."""
    failures = np.zeros(2)
    for seed in range(60):
        random = np.random.default_rng(seed)
        indices, x = build_copies(kind, random.normal(size=(80, 8)), random)
        x += (kind == "grouped") * 0.3 * random.normal(size=x.shape)
        y, groups = coin_flips(seed, 80)[indices], indices if kind == "grouped" else None
        curve = ntrf.learning_curve(x, y, groups=groups, delta=0.2, seed=seed, ridge=1e-3)
        failures += np.less([curve.guarantee.bound, curve.hold_out.bound], 0.5)
    assert (failures <= 0.2 * 60).all()


def test_a_kernel_that_knows_the_labels_gives_no_held_out_figures():
    x, y = np.random.default_rng(0).normal(size=(120, 200)), coin_flips(0, 120)
    trained = ntrf.as_model(lambda w, x: x @ w, np.linalg.lstsq(x, -y)[0])
    curve, audit = ntrf.learning_curve(x, y, kernel=trained), ntrf.audit(x, y, kernel=trained)
    assert (curve.guarantee.bound, curve.hold_out, len(audit.suspects)) == (None, None, 0)
    assert np.isnan(audit.leave_one_out_error)
    assert "already knows these labels" in audit.caution
    assert "fitted_on_training=False" in str(curve.guarantee)
    with pytest.raises(ValueError, match="probabilities are withheld"):
        ntrf.NTKClassifier(kernel=trained).fit(x, y).predict_proba(x)
    with pytest.raises(ValueError, match="deviations are withheld"):
        ntrf.NTKRegressor(kernel=trained).fit(x, -y).predict(x, return_std=True)
    assert ntrf.learning_curve(x, y, kernel=trained, fitted_on_training=False).hold_out
    assert ntrf.learning_curve(x, y, kernel=trained.with_weights(sphere(1, 1, 200)[0])).hold_out
    assert ntrf.learning_curve(x, y, fitted_on_training=True).guarantee.withheld


@pytest.mark.slow
def test_numbered_stores_are_categories():
    random = np.random.default_rng(0)
    stores, week = 1 + np.arange(900) % 45, np.arange(900) // 45
    sales = (
        random.lognormal(size=46)[stores] + 0.3 * np.sin(week / 3) + 0.1 * random.normal(size=900)
    )
    x = pd.DataFrame({"Store": stores, "week": week, "price": random.normal(size=900)})

    def compute_error(x, **options):
        model = ntrf.NTKRegressor(**options).fit(x[::2], sales[::2])
        return np.mean((model.predict(x[1::2]) - sales[1::2]) ** 2)

    expected = compute_error(x.assign(Store="store " + x["Store"].astype(str)))
    assert compute_error(x) == pytest.approx(expected, rel=1e-4)
    assert compute_error(x.to_numpy(), categorical=[0]) == pytest.approx(expected, rel=1e-4)
    assert compute_error(x, categorical=[]) > 2 * expected


def test_the_audit_refuses_measurements():
    with pytest.raises(ValueError, match="measurements, not classes"):
        ntrf.audit(*load_diabetes(return_X_y=True))


@pytest.mark.slow
def test_the_commands_take_groups(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = build_visits(40, 3)
    x.assign(patient_id="P" + x["patient_id"].astype(str), label=y).to_csv("a.csv", index=False)
    x.assign(label=y).rename(columns={"patient_id": "bed"}).to_csv("b.csv", index=False)
    for arguments, expected in (
        (["a.csv"], 40),
        (["a.csv", "--no-groups"], 120),
        (["a.csv", "--keep-column", "patient_id"], 120),
        (["b.csv", "--groups", "BED"], 40),
    ):
        for name in ("audit", "curve"):
            assert json.loads(command(name, *arguments, "--json")[1])["group_count"] == expected
    assert "on 8 other groups" in command("curve", "a.csv")[1]


def build_dates(days):
    return [f"{day:02}/{1 + i % 12:02}/2024" for i, day in enumerate(days)]


TOWNS = [f"town {letter}" for letter in "abcdefghijklmnopqrstuvwxy"]


@pytest.mark.parametrize(
    ("training_values", "test_count"),
    [
        (["true", "false", "unknown"], 2),
        (["01", "02", "03", "04", "1", "X1"], 4),
        (TOWNS, 25),
        (build_dates([1, 2, 3, 4, 20, 21]), 4),
    ],
    ids=["booleans", "codes", "towns", "dates"],
)
def test_a_test_file_is_read_with_the_training_files_types(
    training_values, test_count, command, tmp_path
):
    for name, count, n in (("a", len(training_values), 300), ("b", test_count, 25)):
        indices = np.arange(n) % count
        table = pd.DataFrame({"value": np.array(training_values)[indices], "outcome": indices % 2})
        table.iloc[:, :: 1 if name == "a" else -1].to_csv(tmp_path / f"{name}.csv", index=False)
    output = command("curve", tmp_path / "a.csv", "--test", tmp_path / "b.csv", "--json")[1]
    assert json.loads(output)["test_errors"][-1] == 0


def test_a_second_table_may_spell_names_and_dates_differently(tmp_path):
    (tmp_path / "a.csv").write_text("first_day,label\n13/01/2024,a\n02/03/2024,b\n")
    (tmp_path / "b.csv").write_text("Label;First Day\na;2024-01-13\nb;2024-03-02\n")
    training = ntrf.load_dataset(tmp_path / "a.csv")
    actual = ntrf.load_dataset(tmp_path / "b.csv", like=training)
    assert (actual.x.tolist(), actual.columns) == ([[19735], [19784]], ("first_day",))


def test_a_test_file_in_another_unit_is_refused(command, tmp_path):
    for name, unit in (("a", "kg"), ("b", "g")):
        rows = (f"{i / 7:.2f} {unit},{int(i > 20)}\n" for i in range(40))
        (tmp_path / f"{name}.csv").write_text("mass,label\n" + "".join(rows))
    status, _, error = command("curve", tmp_path / "a.csv", "--test", tmp_path / "b.csv", "--json")
    assert status == 1
    assert "'0.00 g' in row 2" in error
    assert "not a number in kg" in error
