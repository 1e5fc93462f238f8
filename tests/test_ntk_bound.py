import jax
import numpy as np
import pytest
from oracles import coin_flips, complexity, least_norm, recursion, sphere

import ntrf_jax as ntrf
from ntrf_jax.data.duplicates import first_copies

X, Y = sphere(0, 50, 4), coin_flips(0, 50)


def turned(row, angle):
    across = np.roll(row, 1) - np.roll(row, 1) @ row * row
    return np.cos(angle) * row + np.sin(angle) * across / np.linalg.norm(across)


def test_reference_values_on_the_mnist_sample(digits):
    bound = ntrf.ntk_bound(digits.x, digits.y, depth=5)
    np.testing.assert_allclose(
        [bound.complexity, bound.infimum], [0.3919529660, 0.3554372201], rtol=1e-8
    )


@pytest.mark.parametrize(("seed", "d", "depth"), [(0, 4, 2), (1, 4, 5), (2, 2, 3), (3, 4, 100)])
def test_values_match_independent_solvers(seed, d, depth):
    x = sphere(seed, 50, d)
    kernel, labels = recursion(x, x, depth)[0], np.array([np.sign(x[:, 0]), coin_flips(seed, 50)])
    bound = ntrf.ntk_bound(x, labels, depth=depth, infimum=True, smallest_eigenvalue=True, width=10)
    np.testing.assert_allclose(bound.complexity, [complexity(kernel, y) for y in labels], rtol=1e-6)
    np.testing.assert_allclose(bound.infimum, [least_norm(kernel, y) for y in labels], rtol=1e-6)
    np.testing.assert_allclose(bound.smallest_eigenvalue, np.linalg.eigvalsh(kernel)[0], rtol=1e-6)
    np.testing.assert_allclose(bound.step_size, bound.infimum / 10)


@pytest.mark.slow
def test_a_float32_factor_still_gives_float64_values():
    x = sphere(0, 2100, 30)
    y = np.sign(x[:, 0] * x[:, 1])
    with jax.enable_x64(True):
        kernel = np.asarray(ntrf.analytic_ntk(x, depth=5))
    bound = ntrf.ntk_bound(x, y, depth=5, infimum=False, smallest_eigenvalue=True)
    np.testing.assert_allclose(bound.complexity, complexity(kernel, y), rtol=1e-9)
    np.testing.assert_allclose(bound.smallest_eigenvalue, np.linalg.eigvalsh(kernel)[0], rtol=1e-6)


def test_the_infimum_is_computed_only_where_asked():
    assert ntrf.ntk_bound(X, [Y, -Y], depth=5).infimum is None
    infimum = ntrf.ntk_bound(X, [Y, -Y], depth=5, infimum=[1]).infimum
    assert np.isnan(infimum[0])
    assert infimum[1] == pytest.approx(ntrf.ntk_bound(X, Y, depth=5).infimum, rel=1e-9)


@pytest.mark.parametrize("angle", [0, 5e-8])
def test_duplicates_count_once_or_conflict(angle):
    x = np.vstack([X, turned(X[7], angle)])
    bound = ntrf.ntk_bound(
        x, [[*Y, Y[7]], [*Y, -Y[7]]], depth=5, infimum=True, smallest_eigenvalue=True
    )
    alone = ntrf.ntk_bound(X, Y, depth=5)
    np.testing.assert_allclose(bound.complexity, [alone.complexity * (50 / 51) ** 0.5, np.inf])
    np.testing.assert_allclose(bound.infimum, [alone.infimum * (50 / 51) ** 0.5, np.inf])
    assert [pairs.tolist() for pairs in bound.conflicts] == [[], [[7, 50]]]
    assert bound.smallest_eigenvalue == 0


@pytest.mark.parametrize("depth", [2, 5])
@pytest.mark.parametrize("angle", [1e-4, 1e-6, 2e-7])
def test_close_rows_with_opposite_labels_get_the_right_value(angle, depth):
    x, y = np.vstack([X, turned(X[7], angle)]), np.append(Y, -Y[7])
    kernel, bound = recursion(x, x, depth)[0], ntrf.ntk_bound(x, y, depth=depth)
    np.testing.assert_allclose(bound.complexity, complexity(kernel, y), rtol=1e-6)
    assert 0.99 * bound.complexity < bound.infimum <= bound.complexity


def test_antipodal_pairs_at_depth_two():
    half = sphere(0, 9, 3)
    x, even, separable, mixed = np.vstack([half, -half]), *np.sign(half.T[:2]), coin_flips(1, 9)
    kernel = recursion(x, x, 2)[0]
    labels = np.array([[*even, *even], [*separable, *-separable], [*mixed, *-mixed]])
    bound = ntrf.ntk_bound(x, labels, depth=2, infimum=True)
    finite = np.sqrt(labels[0] @ np.linalg.pinv(kernel, 1e-10) @ labels[0] / 18)
    np.testing.assert_allclose(bound.complexity, [finite, np.inf, np.inf], rtol=1e-6)
    np.testing.assert_allclose(bound.infimum, [least_norm(kernel, y) for y in labels], rtol=1e-6)
    assert np.isinf(bound.infimum).tolist() == [False, False, True]


@pytest.mark.parametrize("seed", range(3))
def test_duplicate_search_agrees_with_all_pairs(seed):
    random = np.random.default_rng(seed)
    x = sphere(seed, 40, 20)[random.integers(40, size=150)]
    x += sphere(seed + 9, 150, 20) * random.choice([0, 1e-16, 4e-8, 3e-7], (150, 1))
    close = np.linalg.norm(x[:, None] - x, axis=2) <= 1e-7
    np.testing.assert_array_equal(first_copies(x), close.argmax(axis=1))


def spoiled(value):
    x = X.copy()
    x[[3, 9]] = value
    return x


@pytest.mark.parametrize(
    ("x", "y", "depth", "message"),
    [
        (spoiled(np.nan), Y, 5, "NaN in rows 3, 9"),
        (spoiled(np.inf), Y, 5, "infinite values in rows 3, 9"),
        (spoiled(0), Y, 5, "all zero in rows 3, 9.*normalize_rows"),
        (spoiled(1), Y, 5, "unit norm in rows 3, 9.*normalize_rows"),
        (X, np.r_[0, Y[1:]], 5, "other than .1 and -1 in row 0.*binary_labels"),
        (X, Y[1:], 5, "x has 50 rows"),
        (X[:0], Y[:0], 5, "no rows"),
        (X, Y, 1, "depth"),
    ],
)
def test_bad_input_names_cause_rows_and_fix(x, y, depth, message):
    with pytest.raises(ValueError, match=message):
        ntrf.ntk_bound(x, y, depth=depth)


def test_a_smooth_kernel_gives_the_right_value_or_none():
    x, y = np.vstack([X, turned(X[7], 2e-4)]), np.append(Y, -Y[7])
    with pytest.raises(ArithmeticError, match="looser tolerance"):
        ntrf.ntk_bound(x, y, depth=3, get="nngp")
    bound = ntrf.ntk_bound(x, y, depth=3, get="nngp", tolerance=1e-3, infimum=False)
    assert bound.complexity == pytest.approx(complexity(recursion(x, x, 3)[1], y), rel=1e-3)


def test_classes_give_the_root_mean_square_over_each_against_the_rest():
    x = sphere(0, 30, 4)
    classes = x[:, :3].argmax(axis=1)
    with jax.enable_x64(True):
        kernel = np.asarray(ntrf.analytic_ntk(x, depth=3))
    vectors = [np.where(classes == k, 1.0, -1) for k in range(3)]
    found = ntrf.ntk_bound(x, np.array(list("abc"))[classes], depth=3, targets="classes", width=8)
    for value, oracle in ((found.complexity, complexity), (found.infimum, least_norm)):
        expected = np.mean([oracle(kernel, y) ** 2 for y in vectors]) ** 0.5
        assert value == pytest.approx(expected, rel=1e-5)
    two = ntrf.ntk_bound(x, 1 * (classes == 0), depth=3, targets="classes")
    assert two[:2] == pytest.approx(ntrf.ntk_bound(x, vectors[0], depth=3)[:2])
    with pytest.raises(ValueError, match='targets="classes"'):
        ntrf.ntk_bound(x, 1 * (classes == 0), depth=3)
    x[1], classes[:2] = x[0], (1, 2)
    clash = ntrf.ntk_bound(x, classes, depth=3, targets="classes")
    assert (clash.complexity, clash.conflicts.tolist()) == (np.inf, [[0, 1]])


def test_real_targets_of_any_scale_give_their_complexity():
    x = sphere(0, 30, 4)
    y, scales = np.sin(3 * x[:, 0]), np.array([1, 1e-200, 1e200, 0])
    with jax.enable_x64(True):
        expected = complexity(np.asarray(ntrf.analytic_ntk(x, depth=3)), y)
    found = ntrf.ntk_bound(x, np.outer(scales, y), depth=3, targets="real")
    np.testing.assert_allclose(found.complexity, expected * scales, rtol=1e-6)
    assert ntrf.ntk_bound(x, y, depth=3, targets="real")[:2] == (pytest.approx(expected), None)
    with pytest.raises(ValueError, match="infimum=True has no effect"):
        ntrf.ntk_bound(x, y, depth=3, targets="real", infimum=True)
