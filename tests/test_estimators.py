import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import recursion, sphere
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ntrf_jax as ntrf

X, NEW = sphere(0, 50, 4), sphere(1, 9, 4)
Y = 3 + X[:, 0] * X[:, 1]


@pytest.mark.parametrize("get", ["ntk", "nngp"])
def test_mean_and_variance_match_closed_forms(get):
    x = np.r_[X[:-1], X[:1]]  # with a duplicate
    both = recursion(np.r_[x, NEW], np.r_[x, NEW], 3)[get == "nngp"]
    train, cross = both[:50, :50] + 0.01 * both[0, 0] * np.eye(50), both[50:, :50]
    mean = Y.mean() + cross @ np.linalg.solve(train, Y - Y.mean())
    variance = both[0, 0] - np.diag(cross @ np.linalg.solve(train, cross.T))
    model = ntrf.NTKRegressor(3, get=get, ridge=0.01, preprocessing="none").fit(x, Y)
    np.testing.assert_allclose(model.predict(NEW), mean, atol=1e-8)
    np.testing.assert_allclose(model.predict_variance(NEW), variance, atol=1e-8)
    given = ntrf.NTKRegressor(kernel="precomputed", ridge=0.01).fit(both[:50, :50], Y)
    np.testing.assert_allclose(given.predict(cross), mean, atol=1e-8)
    np.testing.assert_allclose(
        given.predict_variance(cross, diagonal=np.diag(both)[50:]), variance, atol=1e-8
    )


def test_standard_deviations_follow_the_targets_units():
    _, small = ntrf.NTKRegressor().fit(X, Y).predict(NEW, return_std=True)
    _, large = ntrf.NTKRegressor().fit(X, 100 * Y).predict(NEW, return_std=True)
    np.testing.assert_allclose(large, 100 * small, rtol=1e-6)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
@pytest.mark.slow
def test_defaults_are_near_a_standardized_svm(name):
    data = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, new, y, truth = train_test_split(*data, test_size=0.5, random_state=0)
    svm = make_pipeline(StandardScaler(), SVC()).fit(x, y).score(new, truth)
    assert ntrf.NTKClassifier().fit(x, y).score(new, truth) >= svm - 0.03


def test_duplicate_rows_interpolate_without_a_ridge():
    x, y = datasets.load_iris(return_X_y=True)
    np.testing.assert_allclose(
        ntrf.NTKClassifier(ridge=0).fit(x, y).decision_function(x), np.eye(3)[y], atol=1e-6
    )


def test_grid_search_in_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), ntrf.NTKRegressor())
    search = GridSearchCV(pipeline, {"ntkregressor__ridge": ["auto", 1e4]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"ntkregressor__ridge": "auto"}


def test_saved_models_predict_the_same(tmp_path):
    table, labels = pd.DataFrame(X, columns=list("abcd")), pd.Series(np.where(Y > 3, "high", "löw"))
    model = ntrf.NTKClassifier(depth=np.int64(3), ridge="auto").fit(table, labels)
    model.save(tmp_path / "model")
    loaded = ntrf.NTKClassifier.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    for method in ("predict", "decision_function", "predict_variance"):
        np.testing.assert_array_equal(getattr(loaded, method)(table), getattr(model, method)(table))
    with pytest.raises(ValueError, match="holds an NTKClassifier"):
        ntrf.NTKRegressor.load(tmp_path / "model")
    (tmp_path / "model").write_bytes((tmp_path / "model").read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        ntrf.NTKClassifier.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["classifier", "regressor", "images", "precomputed"])
def test_models_saved_as_version_1_predict_the_same(name, tmp_path):
    folder = Path(__file__).with_name("released")
    expected = json.loads((folder / "predictions.json").read_bytes())[name]
    new = np.array(expected.pop("new"))
    new = pd.DataFrame(new, columns=list("abc")) if name == "classifier" else new
    kind = ntrf.NTKClassifier if "decision_function" in expected else ntrf.NTKRegressor
    kind.load(folder / f"{name}.npz").save(tmp_path / "again")
    for model in (kind.load(folder / f"{name}.npz"), kind.load(tmp_path / "again")):
        for method, values in expected.items():
            found = model.predict(new, True)[1] if method == "std" else getattr(model, method)(new)
            is_text = found.dtype.kind == "U"
            assert found.tolist() == (values if is_text else pytest.approx(values, rel=1e-8))


@pytest.mark.parametrize("name", ["classifier", "regressor", "stax"])
def test_models_saved_as_version_2_predict_the_same(name, tmp_path):
    directory = Path(__file__).with_name("released") / "format2"
    expected = json.loads((directory / "predictions.json").read_bytes())[name]
    new = (pd.DataFrame if name == "classifier" else np.array)(expected.pop("new"))
    kind = ntrf.NTKRegressor if name == "regressor" else ntrf.NTKClassifier
    kind.load(directory / f"{name}.npz").save(tmp_path / "again")
    for model in (kind.load(directory / f"{name}.npz"), kind.load(tmp_path / "again")):
        for method, values in expected.items():
            actual = model.predict(new, True)[1] if method == "std" else getattr(model, method)(new)
            is_text = actual.dtype.kind == "U"
            assert np.all(actual == (values if is_text else pytest.approx(np.array(values), 1e-8)))


def test_a_flipped_bit_in_the_zip_directory_is_harmless_or_reported(tmp_path):
    original = Path(__file__).with_name("released") / "format2/regressor.npz"
    content, expected = original.read_bytes(), repr(vars(ntrf.NTKRegressor.load(original)))
    start, outcomes = content.index(b"PK\x01\x02"), set()
    for bit in range(8 * start, 8 * (start + 56)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        (tmp_path / "model").write_bytes(damaged)
        try:
            outcomes.add(repr(vars(ntrf.NTKRegressor.load(tmp_path / "model"))) == expected)
        except ValueError as error:
            outcomes.add("damaged" if "is damaged" in str(error) else str(error))
    assert outcomes == {True, "damaged"}


def test_other_spellings_of_a_label_are_merged_or_named():
    labels = ["light", "dark"] * 22 + ["light.", "ｌｉｇｈｔ", "da rk", "A+", "A-", "1."]
    with pytest.warns(UserWarning, match="kept apart: da rk, dark\\."):
        model = ntrf.NTKClassifier().fit(X, labels)
    assert model.classes_.tolist() == ["1.", "A+", "A-", "da rk", "dark", "light"]


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    np.savez(tmp_path / "new.npz", header='{"format_version": 99}')
    with pytest.raises(ValueError, match="Upgrade"):
        ntrf.NTKRegressor.load(tmp_path / "new.npz")


def test_the_error_of_each_ridge_equals_refitting():
    y = Y + 0.2 * np.random.default_rng(0).normal(size=50)
    weights, kernel = np.linspace(0.3, 2, 50), recursion(X, X, 5)[0]
    model = ntrf.NTKRegressor(preprocessing="none").fit(X, y, weights)
    y -= np.average(y, weights=weights)
    for ridge, error in model.ridge_errors_.items():
        system, squares = kernel + np.diag(3 * ridge / weights), []
        for i, rest in enumerate(~np.eye(50, dtype=bool)):
            fitted = kernel[i, rest] @ np.linalg.solve(system[rest][:, rest], y[rest])
            squares.append((y[i] - fitted) ** 2)
        assert error == pytest.approx(weights @ squares / (weights @ y**2), rel=1e-6)
    assert model.ridge_ == min(model.ridge_errors_, key=model.ridge_errors_.get)


@pytest.mark.slow
def test_the_ridge_runs_from_interpolation_to_the_mean():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (700, 2))
    y = np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1])
    auto, tiny = (
        np.std(
            ntrf.NTKRegressor(get="nngp", ridge=r).fit(x[:300], y[:300]).predict(x[300:]) - y[300:]
        )
        for r in ("auto", 1e-8)
    )
    assert auto < 2 * tiny
    assert ntrf.NTKRegressor().fit(x[:300], random.normal(size=300)).predict(x).std() < 0.2
    x, new, y, truth = train_test_split(*datasets.load_diabetes(return_X_y=True), random_state=1)
    assert ntrf.NTKRegressor().fit(x, y).score(new, truth) > 0.39


def test_a_search_cut_short_by_rounding_says_so():
    t = np.linspace(0, 1, 50)
    kernel = np.float32(np.exp(-((t[:, None] - t) ** 2)))
    with pytest.warns(UserWarning, match="still falls"):
        ntrf.NTKRegressor(kernel="precomputed").fit(kernel, np.sin(12 * t))


@pytest.mark.parametrize("route", ["dense", "cached"])
@pytest.mark.slow
def test_detail_that_a_sample_misses_is_still_fitted_and_calibrated(route, monkeypatch):
    for name in ("ridge.LARGEST_EXACT", "tuning.LARGEST_EXACT"):
        monkeypatch.setattr(f"ntrf_jax.learning.{name}", 500)
    monkeypatch.setattr("ntrf_jax.learning.tuning.RIDGE_SAMPLE", 20)
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (1200, 2))
    y = np.sin(9 * x[:, 0]) * np.cos(9 * x[:, 1]) + 0.05 * random.normal(size=1200)
    model = ntrf.NTKRegressor(route=route).fit(x[:601], y[:601])
    mean, std = model.predict(x[601:], return_std=True)
    assert np.std(mean - y[601:]) < 0.4 * np.std(y)
    assert 0.9 <= np.mean(np.abs(mean - y[601:]) < 1.96 * std) <= 0.98


def noisy(kind, n, random):
    t = random.integers(10, size=n) if kind == "repeated" else random.uniform(0, 9, n)
    noise = {"uniform": random.uniform(-1, 1, n), "heavy": random.standard_t(2, n)}
    return t[:, None], np.sin(t) + 0.3 * noise.get(kind, random.normal(size=n))


@pytest.mark.parametrize("ridge", ["auto", 0])
@pytest.mark.parametrize("kind", ["repeated", "normal", "uniform", "heavy", "copied"])
def test_intervals_cover_new_noisy_targets(kind, ridge):
    random = np.random.default_rng(0)
    (x, y), (new, truth) = noisy(kind, 300, random), noisy(kind, 1000, random)
    rows = np.repeat(np.arange(300), 3 if kind == "copied" else 1)
    model = ntrf.NTKRegressor(ridge=ridge).fit(x[rows], y[rows])
    mean, std = model.predict(new, return_std=True)
    assert 0.9 <= np.mean(np.abs(mean - truth) < 1.96 * std) <= 0.98
    assert model.predict([[4.5]], return_std=True)[1] < 2


def test_intervals_with_a_precomputed_kernel():
    y, both = Y + 0.1 * sphere(2, 1, 50)[0], recursion(np.r_[X, NEW], np.r_[X, NEW], 5)[0]
    expected = ntrf.NTKRegressor(preprocessing="none").fit(X, y).predict(NEW, return_std=True)
    model = ntrf.NTKRegressor(kernel="precomputed").fit(both[:50, :50], y)
    np.testing.assert_allclose(model.predict(both[50:, :50], return_std=True), expected, rtol=1e-6)
    x, y = noisy("normal", 900, np.random.default_rng(0))
    kernel = recursion(np.c_[x, 1 + 0 * x], np.c_[x, 1 + 0 * x][:300], 3)[0]
    model = ntrf.NTKRegressor(kernel="precomputed").fit(kernel[:300], y[:300])
    for diagonal in (None, 2 * (1 + x[300:, 0] ** 2)):
        mean, std = model.predict(kernel[300:], return_std=True, diagonal=diagonal)
        assert 0.9 <= np.mean(np.abs(mean - y[300:]) < 1.96 * std) <= 0.98


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("sharpness", [0, 1, 5])
def test_probabilities_are_near_the_true_ones(sharpness, weighted):
    random = np.random.default_rng(sharpness)
    x = random.normal(size=(1500, 3))
    odds = np.exp(sharpness * x + [1, 0, -1])
    true = odds / odds.sum(axis=1, keepdims=True)
    y = (true.cumsum(axis=1) < random.random((1500, 1))).sum(axis=1)
    weights = random.integers(2, 6, 500) if weighted else None
    model = ntrf.NTKClassifier().fit(x[:500], y[:500], weights)
    found = model.predict_proba(x[500:])
    assert log_loss(y[500:], found) < log_loss(y[500:], true[500:]) + 0.06
    np.testing.assert_array_equal(found.argmax(axis=1), model.predict(x[500:]))


def test_weights_act_as_copies_past_the_smallest_tables():
    x, y = noisy("normal", 120, np.random.default_rng(0))
    counts = np.random.default_rng(1).integers(4, size=120)
    models = (
        ntrf.NTKRegressor().fit(x, y, counts),
        ntrf.NTKRegressor().fit(x.repeat(counts, 0), y.repeat(counts)),
    )
    np.testing.assert_allclose(*(model.predict(x, return_std=True) for model in models), atol=1e-7)
    with pytest.raises(ValueError, match="negative or not finite in row 1"):
        ntrf.NTKRegressor().fit(x[:2], y[:2], [1, -1])


@pytest.mark.slow
def test_heavy_tails_and_sentinels_do_not_hide_the_signal():
    random = np.random.default_rng(0)
    z = random.normal(size=2000)
    x = np.c_[np.exp(10 + 2 * z), random.normal(size=(2000, 2)), random.integers(2, size=(2000, 3))]
    assert ntrf.NTKClassifier().fit(x[:700], z[:700] > 0).score(x[700:], z[700:] > 0) >= 0.95
    assert len(ntrf.audit(x[:700], z[:700] > 0).suspects) < 0.02 * 700
    x[:, 0] = z
    clean = ntrf.NTKClassifier().fit(x[:700], z[:700] > 0).score(x[700:], z[700:] > 0)
    x[:35, 0] = -999
    assert ntrf.NTKClassifier().fit(x[:700], z[:700] > 0).score(x[700:], z[700:] > 0) > clean - 0.02


@pytest.mark.slow
def test_images_keep_their_amplitude_only_where_it_carries_the_label():
    random = np.random.default_rng(0)
    loud = random.integers(2, size=600)
    windows = random.normal(size=(600, 10, 3)) * (1 + 2 * loud)[:, None, None]
    assert (
        ntrf.NTKClassifier().fit(windows[:300], loud[:300]).score(windows[300:], loud[300:]) > 0.98
    )
    data = ntrf.load_dataset("mnist-5k").take(random.permutation(5000)[:300])
    assert ntrf.audit(data.x, data.labels).preprocessing == "unit"


def test_a_mixed_data_frame_needs_no_options(tmp_path):
    random = np.random.default_rng(0)
    colour, size = random.choice(["red", "green", "blue"], 300), random.normal(size=300)
    labels = (colour == "red") ^ (size > 0)
    table = pd.DataFrame(
        {
            "Id": range(300),
            "name": [f"person {i}" for i in range(300)],
            "colour": np.where(random.random(300) < 0.1, np.char.upper(colour), colour),
            "size": pd.Series(size, dtype=object).mask(random.random(300) < 0.03, "?"),
            "age": pd.array([pd.NA, *random.integers(3, size=299)], "Int64"),
        }
    )
    train, test, y, truth = train_test_split(table, labels, random_state=0)
    with pytest.warns(UserWarning, match="Id: left out.*name: left out"):
        model = ntrf.NTKClassifier().fit(train, y)
    assert model.score(test, truth) > 0.9
    assert all(name in " ".join(model.notes_) for name in table)
    model.save(tmp_path / "model")
    test = test.assign(colour=[None, "pink", *test["colour"][2:]])
    loaded = ntrf.NTKClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(test), model.predict_proba(test))
    with pytest.raises(ValueError, match="size has the text 'big' in row 0"):
        model.predict(test.assign(size="big"))
    kept = ntrf.NTKClassifier(keep_columns=["Id", "name"]).fit(train, y)
    assert "left out" not in " ".join(kept.notes_)


def test_sparse_matrices_act_as_dense_ones():
    sparse, signs = scipy.sparse.csr_array(X), np.sign(X[:, 0])
    assert ntrf.audit(sparse, signs).complexity == ntrf.audit(X, signs).complexity
    assert ntrf.ntk_bound(sparse, signs, depth=3)[:2] == ntrf.ntk_bound(X, signs, depth=3)[:2]
    with pytest.raises(MemoryError, match="dense"):
        ntrf.NTKRegressor().fit(scipy.sparse.csr_array((10**5, 10**7)), np.zeros(10**5))


def test_a_target_in_proportion_to_a_heavy_tail_keeps_it():
    x = np.random.default_rng(0).lognormal(0, 1.5, (500, 2))
    for y, method in ((x @ [2, 1], "range"), (np.log(x).sum(axis=1), "robust")):
        assert ntrf.NTKRegressor().fit(x, y).preparation_.method == method


def test_a_long_table_of_few_distinct_rows_is_solved_exactly():
    random = np.random.default_rng(0)
    x, chances = random.integers(8, size=(25_000, 1)), random.random(8)
    model = ntrf.NTKClassifier().fit(x, random.random(25_000) < chances[x[:, 0]])
    assert model.route_ == "dense"
    np.testing.assert_allclose(model.predict_proba(np.arange(8)[:, None])[:, 1], chances, atol=0.03)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA], ids=repr)
def test_a_missing_target_is_named(gap):
    with pytest.raises(ValueError, match="NaN or infinite in row 1"):
        ntrf.NTKRegressor().fit(X[:3], [1.0, gap, 2.0])
