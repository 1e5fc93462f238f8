"""The label audit against cleanlab, on labels flipped at random."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler, normalize

import ntrf_jax as ntrf
from benchmarks.harness import Case, Inputs, Row, timed
from benchmarks.limits import solve_need


def _examples(name: str, inputs: Inputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return our features, the peers' features and the class indices."""
    if not name.startswith("mnist"):
        x, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        return x, StandardScaler().fit_transform(x), labels
    data = inputs.images()
    rows = (
        np.flatnonzero(np.isin(data.labels, [3, 8])) if name == "mnist-3-8" else np.arange(10_000)
    )
    data = data.take(rows[rows < len(data.x)][:: inputs.size(1, 10)])
    pixels = data.x.reshape(len(data.x), -1).astype(np.float32) / 255
    return data.x, pixels, np.unique(data.labels, return_inverse=True)[1]


def _flipped(labels: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    random, count = np.random.default_rng(0), labels.max() + 1
    wrong = random.permutation(len(labels)) < round(ratio * len(labels))
    return (labels + wrong * random.integers(1, count, len(labels))) % count, wrong


def _cross_validated(model: Any, x: np.ndarray, labels: np.ndarray) -> Any:
    return cross_val_predict(model, x, labels, cv=5, method="predict_proba", n_jobs=-1)


def _by_neighbours(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The labels' shares among the ten nearest other rows, as in cleanlab's `Datalab`."""
    return KNeighborsClassifier(10, n_jobs=-1).fit(x, labels).predict_proba(None)  # pyright: ignore


def _cleanlab(chances_of: Callable[..., Any], x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    from cleanlab.rank import get_label_quality_scores

    chances, methods = chances_of(x, labels), ("self_confidence", "normalized_margin")
    return -np.array([get_label_quality_scores(labels, chances, method=m) for m in methods])


def against_cleanlab(name: str, inputs: Inputs) -> Iterator[Row]:
    x, peer_x, true = _examples(name, inputs)
    # Early stopping makes the MLP faster and keeps it from learning the flips. On the small
    # tables it stops too early, so there the MLP runs to the end.
    mlp = MLPClassifier(early_stopping=name.startswith("mnist"), random_state=0)
    routes = {
        # Scaling its inputs gives the logistic regression ten times the usual penalty.
        "logistic": (partial(_cross_validated, LogisticRegression()), 0.1**0.5 * peer_x),
        "MLP": (partial(_cross_validated, mlp), peer_x),
        "neighbours": (_by_neighbours, peer_x),
        "neighbours by angle": (_by_neighbours, normalize(peer_x)),
    }
    for route in routes.values():  # starts the peers' workers
        _cleanlab(route[0], route[1][::5], true[::5])
    for ratio in (0.05, 0.1, 0.3):
        labels, wrong = _flipped(true, ratio)
        ours = timed(ntrf.audit, x, labels, repeats=0)
        peers = {key: timed(_cleanlab, *route, labels, repeats=0) for key, route in routes.items()}
        precision = partial(average_precision_score, wrong)
        scores = {key: max(map(precision, timing.result)) for key, timing in peers.items()}
        best = max(scores, key=scores.__getitem__)
        note = f"AP {precision(ours.result.probability):.4f}; "
        note += ", ".join(f"{key} {score:.4f}" for key, score in scores.items())
        note += f"; F1 {f1_score(wrong, ours.result.probability > 0.5):.3f}"
        work = f"audit, {name}, n = {len(x):,}, {ratio:.0%} flipped"
        share = solve_need(len(x), x[0].size, factorizations=3).share(ours)
        yield Row(work, ours, f"cleanlab, {best}", peers[best].best, note, share)


def approximate(inputs: Inputs) -> Iterator[Row]:
    x, _, true = _examples("mnist-10", inputs)
    labels, wrong = _flipped(true, 0.1)
    rough, exact = (
        timed(partial(ntrf.audit, x, labels, route=r), repeats=0) for r in ("cached", "dense")
    )
    tops = [timing.result.ranking[: wrong.sum()] for timing in (rough, exact)]
    scores = [
        average_precision_score(wrong, timing.result.probability) for timing in (rough, exact)
    ]
    note = f"AP {scores[0]:.4f} against {scores[1]:.4f}"
    note += f"; {np.isin(*tops).mean():.1%} of the top tenth shared"
    yield Row(
        f"approximate audit, mnist-10, n = {len(x):,}", rough, "the exact audit", exact.best, note
    )


CASES: dict[str, Case] = {
    **{
        f"audit-{name}": partial(against_cleanlab, name)
        for name in ("mnist-3-8", "mnist-10", "breast_cancer", "digits")
    },
    "audit-approximate": approximate,
}
