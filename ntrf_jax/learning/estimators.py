"""Infinite-width networks as scikit-learn estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from jax.sharding import Mesh
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from ntrf_jax.checks import as_names, reject_rows
from ntrf_jax.data.labels import read_labels, spelled_as
from ntrf_jax.data.preparation import Preprocessing
from ntrf_jax.kernels.choice import DEFAULT_DEPTH, KernelArgument
from ntrf_jax.kernels.function import Kind
from ntrf_jax.learning.base import KernelRidge
from ntrf_jax.learning.calibration import Probabilities, interval_terms
from ntrf_jax.learning.grouping import GroupsArgument
from ntrf_jax.progress import Progress, silent
from ntrf_jax.solve.routes import Route


class NTKClassifier(ClassifierMixin, KernelRidge):
    """Kernel ridge regression on one-hot labels, with an infinite-width network's kernel.

    Args:
        depth: L, for the paper's kernel.
        kernel: instead, a model from `as_model`, a neural-tangents `kernel_fn`, or "precomputed".
        get: "ntk" or "nngp".
        ridge: a share of the kernel's mean diagonal; "auto" chooses it by leave-one-out error.
        preprocessing: "robust", "range", "unit" or "none". "auto" gives your own kernel the
            rows as they are, tables "robust" and images "unit", unless that clearly loses signal.
        keep_columns: a DataFrame's columns to use even though they seem to count or name the rows.
        keep_labels: labels to take as written, such as a real class called NA.
        categorical: columns whose numbers are codes. By default they are detected.
        route: "dense", "cached" or "matrix_free"; "auto" takes the fastest that fits in memory.
        tolerance: the relative residual allowed: by default 1e-6 if dense, and otherwise 1e-4.

    After `fit`, `ridge_`, `route_` and `residual_` say what was used and reached, `ridge_errors_`
    and `ridge_rows_` how the ridge was chosen, and `notes_` what was done with each column.

    >>> NTKClassifier().fit([[0], [1], [10], [11]], list("aabb")).predict([[2], [9]]).tolist()
    ['a', 'b']
    """

    def __init__(
        self,
        depth: int = DEFAULT_DEPTH,
        *,
        kernel: KernelArgument = None,
        get: Kind = "ntk",
        ridge: float | str = "auto",
        preprocessing: Preprocessing = "auto",
        keep_columns: Sequence[str] = (),
        keep_labels: Sequence[str] = (),
        categorical: Sequence[str] | None = None,
        route: Route = "auto",
        tolerance: float | None = None,
    ) -> None:
        super().__init__(
            depth,
            kernel=kernel,
            get=get,
            ridge=ridge,
            preprocessing=preprocessing,
            keep_columns=keep_columns,
            categorical=categorical,
            route=route,
            tolerance=tolerance,
        )
        self.keep_labels = keep_labels

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: GroupsArgument = None,
        fitted_on_training: bool | None = None,
        mesh: Mesh | None = None,
        progress: Progress = silent,
    ) -> Self:
        """Fit a table or images to labels.

        Args:
            X: a DataFrame, raw features or images.
            y: numbers or text, shape (n,).
            sample_weight: multiplies each row's squared error.
            groups: the unit that is held out whole to choose the ridge and to calibrate: a column's
                name, or an identifier for each row. By default a recurring identifier column, and
                copies of a row. False takes all rows as independent.
            fitted_on_training: whether `kernel` was trained on these labels, which withholds the
                probabilities. By default they are withheld if a model evidently knows the labels.
            mesh: devices over which to spread the kernel.
            progress: called as progress(stage, done, total).
        """
        x = self._features(X, y, reset=True)
        column = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
        labels = read_labels(column_or_1d(column, warn=True), as_names(self.keep_labels))
        remedy = "Remove those rows, or name a real class such as NA in keep_labels."
        reject_rows(labels.indices < 0, "The label is missing (NaN)", remedy)
        if labels.classes.dtype.kind == "f":
            reject_rows(np.isinf(labels.values()), "The label is infinite", "Remove those rows.")
        check_classification_targets(labels.values())
        targets = (labels.indices[:, None] == np.arange(len(labels.classes))).astype(float)
        left_out = self._fit(
            x,
            targets,
            sample_weight,
            mesh,
            progress,
            groups=groups,
            fitted_on_training=fitted_on_training,
        )[0]
        examples = left_out.examples
        given = examples.targets + self.intercept_
        self.calibration_ = Probabilities.fit(
            given - left_out.residuals(), given.argmax(axis=1), examples.evidence
        )
        self.classes_, self.notes_ = labels.classes, [*labels.notes, *self.notes_]
        self._announce(labels.notes, "keep_labels")
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return a score per class, or for two classes the second's lead, shape (n,)."""
        scores = self._outputs(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the class with the highest score."""
        best = self._outputs(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return each class's probability, calibrated on leave-one-out scores."""
        scores = self._outputs(X)
        self._check_calibrated("The probabilities")
        if self.calibration_ is None:
            raise ValueError("This model was saved without probabilities. Fit it again.")
        return Probabilities(*self.calibration_)(scores)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy, with labels read as `fit` reads them."""
        predicted = self.predict(X)
        labels = spelled_as(y, self.classes_)
        return float(accuracy_score(labels, predicted, sample_weight=sample_weight))


class NTKRegressor(MultiOutputMixin, RegressorMixin, KernelRidge):
    """Kernel ridge regression around the targets' mean.

    It takes `NTKClassifier`'s arguments, but for `keep_labels`.
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: GroupsArgument = None,
        fitted_on_training: bool | None = None,
        mesh: Mesh | None = None,
        progress: Progress = silent,
    ) -> Self:
        """Fit a table or images to targets of shape (n,) or (n, k). See `NTKClassifier.fit`."""
        x, kind = self._features(X, y, reset=True), {"dtype": float, "input_name": "y"}
        if (values := np.asarray(y)).dtype == object:
            y = np.where(pd.isna(values), np.nan, values)
        targets = check_array(y, ensure_2d=False, ensure_all_finite=False, **kind)  # pyright: ignore
        columns = targets.reshape(len(targets), -1)
        reject_rows(~np.isfinite(columns).all(axis=1), "y is NaN or infinite", "Remove those rows.")
        left_out, scales, unit = self._fit(
            x,
            columns,
            sample_weight,
            mesh,
            progress,
            groups=groups,
            fitted_on_training=fitted_on_training,
            measured=True,
        )
        self.variance_terms_ = interval_terms(left_out, self.ridge_, unit) * scales**2
        self.intercept_ = self.intercept_.reshape(targets.shape[1:])
        return self

    def predict(
        self, X: ArrayLike, return_std: bool = False, *, diagonal: ArrayLike | None = None
    ) -> Any:
        """Return the predictions and, on request, the standard deviation of a new, noisy target.

        ±1.96 of them cover about 95%. With a precomputed kernel whose k(x, x) varies, they are the
        same for all rows unless `diagonal` gives those values.
        """
        outputs = self._outputs(X)
        means = outputs.reshape(len(outputs), *self.intercept_.shape)
        if not return_std:
            if diagonal is not None:
                raise ValueError("diagonal is only used with return_std=True.")
            return means
        self._check_calibrated("The standard deviations")
        amplitude, noise, overall = self.variance_terms_
        if self.kernel == "precomputed" and diagonal is None:
            diagonal = self.diagonal_
        if self.kernel == "precomputed" and diagonal is None and np.isfinite(overall).all():
            variances = np.broadcast_to(overall, outputs.shape)
        else:
            variances = self.predict_variance(X, diagonal=diagonal)[:, None] * amplitude + noise
        return means, np.sqrt(variances).reshape(means.shape)
