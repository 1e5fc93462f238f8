"""Slow, plain answers that share no code with the package."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np


def sphere(seed, n, d):
    x = np.random.default_rng(seed).normal(size=(n, d))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def coin_flips(seed, n):
    return np.random.default_rng(seed).choice([-1.0, 1.0], n)


def recursion(x1, x2, depth):
    """Definition 3.7 on angles, in extended precision: returns Θ and Σ."""
    x1, x2 = np.asarray(x1, np.longdouble), np.asarray(x2, np.longdouble)
    r1, r2 = np.sqrt((x1**2).sum(1)), np.sqrt((x2**2).sum(1))
    a, b = (x1 / r1[:, None])[:, None], (x2 / r2[:, None])[None]
    theta = 2 * np.arctan2(np.sqrt(((a - b) ** 2).sum(2)), np.sqrt(((a + b) ** 2).sum(2)))
    pi = np.arccos(np.longdouble(-1))
    sigma = tilde = np.cos(theta)
    for _ in range(depth - 1):
        tilde = tilde * (pi - theta) / pi
        # 1 - Σ, without cancellation at small angles.
        lost = 2 * np.sin(theta / 2) ** 2 - (np.sin(theta) - theta * np.cos(theta)) / pi
        sigma, theta = 1 - lost, 2 * np.arcsin(np.sqrt(lost / 2))
        tilde = tilde + sigma
    norms = np.outer(r1, r2)
    return np.float64(norms * (tilde + sigma) / 2), np.float64(norms * sigma)


def network(params, row):
    for w in params[:-1]:
        row = jax.nn.relu(w @ row)
    return params[-1].shape[1] ** 0.5 * (params[-1] @ row)[0]


@jax.jit
def jacobians(params, x):
    """Each layer's gradients by autodiff, shape (n, weights)."""
    gradients = jax.vmap(jax.grad(network), (None, 0))(params, x)
    return [g.reshape(len(x), -1) for g in gradients]


def least_loss(params, x, y, radius, layers=None):
    """Theorem 3.3's term by a convex solver in weight space."""
    with jax.enable_x64(True):
        params = [jnp.asarray(w, float) for w in params]
        features = [np.asarray(j) for j in jacobians(params, x)]
        offset = np.asarray(jax.vmap(network, (None, 0))(params, x))
    features = features if layers is None else [features[layer] for layer in layers]
    weights = [cp.Variable(j.shape[1]) for j in features]
    scale = radius / params[-1].shape[1] ** 0.5
    output = offset + sum(scale * j @ w for j, w in zip(features, weights, strict=True))
    loss = 4 * cp.sum(cp.logistic(-cp.multiply(y, output))) / len(y)
    return cp.Problem(cp.Minimize(loss), [cp.norm(w) <= 1 for w in weights]).solve(cp.CLARABEL)


def least_model_loss(outputs, groups, y, radius):
    """The same for outputs of shape (n, k), and each group's Jacobian, shape (n, k, size)."""
    n, k = outputs.shape
    # Only the span of the gradients matters, which keeps the problem small.
    roots = [np.linalg.qr(j.reshape(n * k, -1).T, mode="r").T for j in groups]
    weights = [cp.Variable(root.shape[1]) for root in roots]
    change = sum(root @ w for root, w in zip(roots, weights, strict=True))
    logits = outputs + cp.reshape(change, (n, k), order="C")
    if k == 1:
        loss = cp.sum(cp.logistic(-cp.multiply(y, logits[:, 0])))
    else:
        loss = cp.sum(cp.log_sum_exp(logits, axis=1)) - cp.sum(cp.multiply(np.eye(k)[y], logits))
    balls = [cp.norm(w) <= radius for w in weights]
    value = cp.Problem(cp.Minimize(4 * loss / n), balls).solve(cp.CLARABEL)
    return value, np.array([ball.dual_value for ball in balls], float)


def least_norm(kernel, y):
    """Corollary 3.10's infimum by a convex solver in feature space."""
    values, vectors = np.linalg.eigh(kernel)
    kept = values > 1e-11
    w = cp.Variable(kept.sum())
    margins = cp.multiply(y, vectors[:, kept] * np.sqrt(values[kept]) @ w)
    return cp.Problem(cp.Minimize(cp.norm(w)), [margins >= 1]).solve(cp.CLARABEL) / len(y) ** 0.5


def complexity(kernel, y):
    return np.sqrt(y @ np.linalg.solve(kernel, y) / len(y))


def linearized(start):
    def model(params, row):
        delta = tuple(w - w0 for w, w0 in zip(params, start, strict=True))
        return sum(jax.jvp(lambda p: network(p, row), (tuple(start),), (delta,)))

    return model


def sgd_loop(model, params, x, y, step_size):
    """Every iterate and margin of Algorithm 1, one autodiff step at a time."""

    @jax.jit
    def step(params, row, label):
        gradient = jax.grad(lambda p: jnp.logaddexp(0, -label * model(p, row)))(params)
        moved = tuple(w - step_size * g for w, g in zip(params, gradient, strict=True))
        return moved, label * model(params, row)

    iterates, margins = [tuple(params)], []
    for row, label in zip(x, y, strict=True):
        moved, margin = step(iterates[-1], row, label)
        iterates.append(moved)
        margins.append(float(margin))
    return iterates, np.array(margins)


def assert_trees_close(actual, expected, atol):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=atol, rtol=0)


def weight_jacobians(apply_fn, params, x):
    """Each weight's Jacobian of a whole batch's outputs by autodiff, shape (n, k, size)."""
    n = len(jax.tree.leaves(x)[0])
    with jax.numpy_rank_promotion("allow"):
        found = jax.jit(jax.jacrev(lambda p, x: apply_fn(p, x).reshape(n, -1)))(params, x)
    return jax.tree.map(lambda j: np.asarray(j, float).reshape(n, j.shape[1], -1), found)


def all_pairs(found):
    """The kernel of every pair of rows and outputs from such Jacobians, shape (n, n, k, k)."""
    return sum(np.einsum("iap,jbp->ijab", j, j) for j in jax.tree.leaves(found))


def mean_kernel(pairs):
    return np.trace(pairs, axis1=-2, axis2=-1) / pairs.shape[-1]


def assert_same_kernel(found, expected, share=2e-5):
    assert np.shape(found) == expected.shape
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())
