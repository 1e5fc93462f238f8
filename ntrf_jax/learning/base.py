"""What the classifier and the regressor share: fitting, kernel sums, variances and files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from ntrf_jax.checks import check_ridge, check_tolerance, finite_rows, positive_weights
from ntrf_jax.compat.neural_tangents import kernel_fn_of
from ntrf_jax.compat.pickling import Portable
from ntrf_jax.compat.stax_layers import layer_of
from ntrf_jax.data.columns import describe_columns
from ntrf_jax.data.preparation import Preprocessing
from ntrf_jax.kernels.choice import DEFAULT_DEPTH, KernelArgument, KernelChoice, choose_kernel
from ntrf_jax.kernels.function import Kind
from ntrf_jax.learning.examples import Examples, LeftOut
from ntrf_jax.learning.grouping import GroupsArgument, drop_column, split_groups
from ntrf_jax.learning.held_out import HeldOut
from ntrf_jax.learning.inputs import ColumnOptions, for_kernel, prepare
from ntrf_jax.learning.model_file import read_model, write_model
from ntrf_jax.learning.prediction import NEW_ROWS_AT_ONCE, posterior_variances
from ntrf_jax.learning.ridge import RidgeRegression, probe_count
from ntrf_jax.learning.trained_kernel import explain_trained_kernel
from ntrf_jax.learning.tuning import tuned_fit
from ntrf_jax.linalg.strips import kernel_sums
from ntrf_jax.models.base import Model
from ntrf_jax.precision import float64
from ntrf_jax.progress import Progress
from ntrf_jax.pytrees import Rows, is_several, row_count, take_rows
from ntrf_jax.solve.problem import Problem, pose
from ntrf_jax.solve.routes import Route


class KernelRidge(BaseEstimator):
    """Kernel ridge regression around the targets' mean. `NTKClassifier` explains the arguments."""

    def __init__(
        self,
        depth: int = DEFAULT_DEPTH,
        *,
        kernel: KernelArgument = None,
        get: Kind = "ntk",
        ridge: float | str = "auto",
        preprocessing: Preprocessing = "auto",
        keep_columns: Sequence[str] = (),
        categorical: Sequence[str] | None = None,
        route: Route = "auto",
        tolerance: float | None = None,
    ) -> None:
        self.depth = depth
        self.kernel: KernelArgument = kernel
        self.get: Kind = get
        self.ridge = ridge
        self.preprocessing: Preprocessing = preprocessing
        self.keep_columns = keep_columns
        self.categorical = categorical
        self.route: Route = route
        self.tolerance = tolerance

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        scaled = ("robust", "range", "auto" if self.kernel is None else None)
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.allow_nan = self.preprocessing in scaled
        tags.input_tags.sparse = True
        return tags

    def _choice(self) -> KernelChoice:
        return choose_kernel(self.kernel, self.depth, self.get, DEFAULT_DEPTH)

    def _features(self, X: Any, y: Any = "no_validation", *, reset: bool) -> Any:
        """Values are checked later, where the error can name their rows."""
        x = (self._choice().features if reset else self._choice().new_features)(X)
        if isinstance(x, np.ndarray) and not isinstance(self.kernel, Model):
            x = check_array(x, allow_nd=True, ensure_all_finite=False, estimator=self)
        if reset or not self._takes_any_length(x):
            validate_data(self, jax.tree.leaves(x)[0], y, reset=reset, skip_check_array=True)
        return x

    def _takes_any_length(self, x: Any) -> bool:
        """Whether it is for the model to refuse another shape, such as longer sequences."""
        is_raw = self.preparation_.method == "none" and not hasattr(x, "columns")
        return is_raw and isinstance(self.kernel, Model)

    def _fit(
        self,
        x: Any,
        targets: np.ndarray,
        sample_weight: ArrayLike | None,
        mesh: Mesh | None,
        progress: Progress,
        *,
        groups: GroupsArgument,
        fitted_on_training: bool | None,
        measured: bool = False,
    ) -> tuple[LeftOut | HeldOut, np.ndarray, float]:
        """Return leave-one-out values, the targets' scales in them, and the kernel's mean diagonal.

        `measured` targets are not classes. Each counts equally for the ridge, whatever its unit.
        """
        ridge, kernel, first = check_ridge(self.ridge), self._choice(), jax.tree.leaves(x)[0]
        check_tolerance(self.tolerance)
        check_consistent_length(first, targets)
        chosen, weights = positive_weights(sample_weight, len(first))
        intercept = np.average(targets[chosen], 0, weights)
        targets, scales = targets[chosen] - intercept, np.ones(targets.shape[1])
        if measured:
            scales = np.sqrt(np.average(targets**2, 0, weights))
            scales[scales == 0] = 1
        targets /= scales
        options = ColumnOptions.from_arguments(self.keep_columns, self.categorical)
        x, source = split_groups(x, groups, options.features, kernel)
        preparation, rows, row_groups = prepare(
            self.preprocessing,
            x,
            targets,
            weights,
            chosen=chosen,
            choice=kernel,
            options=options,
            groups=source,
            measured=measured,
        )
        if row_groups.kind == "clusters":
            row_groups.check_count(2)
        self.group_column_, self.group_count_ = source.column_index, row_groups.group_count
        self.withheld_ = explain_trained_kernel(
            fitted_on_training, kernel, rows, targets, row_groups, measured=measured
        )
        with float64():
            vectors = targets.shape[1] + probe_count(len(chosen))
            problem, duplicates = pose(kernel, rows, route=self.route, vectors=vectors, mesh=mesh)
            examples = Examples.from_groups(duplicates, row_groups, targets, weights)
            model = RidgeRegression(
                problem, examples.totals, tolerance=self.tolerance, progress=progress
            )
            choice, fit = tuned_fit(model, examples, ridge)
        kept, diagonal = duplicates.kept, model.system.diagonal
        self.rows_ = kernel.take(rows, kept)  # a copy, since the caller may change x
        self.groups_, self.totals_, self.columns_ = duplicates, examples.totals, chosen[kept]
        self.dual_coef_, self.residual_ = fit.coefficients * scales, fit.residual
        self.intercept_, self.input_shape_ = intercept, list(first.shape[1:])
        self.ridge_, self.ridge_errors_, self.ridge_rows_ = choice
        self.preparation_, self.notes_, self.route_ = (
            preparation,
            [*preparation.notes, *row_groups.notes],
            problem.route,
        )
        # A precomputed kernel does not give k(x, x) for new rows, but if it is constant it is this.
        self.diagonal_ = (
            float(diagonal.mean()) if np.ptp(diagonal) <= 1e-5 * diagonal.max() else None
        )
        if preparation.encoding is not None:
            unused = [
                column
                for column in preparation.encoding.columns
                if column.kind in ("counter", "names")
            ]
            self._announce(describe_columns(unused), "keep_columns")
        if groups is None and source.name is not None:
            warnings.warn(f"{row_groups.notes[0]}.", stacklevel=3)
        if self.withheld_:
            self.notes_.append(f"no calibration: {self.withheld_}")
        return fit.left_out, scales, float(diagonal.mean())

    def _check_calibrated(self, quantity: str) -> None:
        if self.withheld_:
            raise ValueError(f"{quantity} are withheld: {self.withheld_}.")

    def _announce(self, notes: Sequence[str], option: str) -> None:
        if notes:
            warnings.warn(f"{'; '.join(notes)}. {option} overrules that.", stacklevel=4)

    def _with_group_column(self, X: Any) -> Any:
        """New rows need no identifier, but scikit-learn expects every column that `fit` saw."""
        index, names = self.group_column_, getattr(self, "feature_names_in_", None)
        if index is None or names is None or not isinstance(X, pd.DataFrame) or names[index] in X:
            return X
        X = X.copy(deep=False)
        X.insert(min(index, X.shape[1]), names[index], 0)
        return X

    def _new_rows(self, X: Any) -> Rows:
        check_is_fitted(self, "dual_coef_")
        x = self._features(self._with_group_column(X), reset=False)
        shape = jax.tree.leaves(x)[0].shape[1:]
        if shape != tuple(self.input_shape_) and not self._takes_any_length(x):
            raise ValueError(
                f"X has rows of shape {shape}, but fit saw {tuple(self.input_shape_)}."
            )
        if self.group_column_ is not None:
            x = drop_column(x, self.group_column_)
        if self.kernel == "precomputed":
            return finite_rows(x)[:, self.columns_]
        prepared = x if is_several(x) else self.preparation_(x)
        return for_kernel(self.preparation_, self._choice(), prepared)

    def _outputs(self, X: Any) -> np.ndarray:
        return self._kernel_sums(self._new_rows(X)) + self.intercept_

    def _kernel_sums(self, new: Rows) -> np.ndarray:
        if self.kernel == "precomputed":
            return new @ self.dual_coef_
        with float64():
            kernel, (rows, new) = self._choice().on(self.rows_, new)
            return kernel_sums(kernel, new, rows, self.dual_coef_)

    def predict_variance(self, X: ArrayLike, *, diagonal: ArrayLike | None = None) -> np.ndarray:
        """Return k(x, x) - kᵀ(K + ridge)⁻¹k: the kernel's Gaussian-process variance, shape (n,).

        Each call solves the training system again. A precomputed kernel also needs `diagonal`,
        the values k(x, x).
        """
        new = self._new_rows(X)
        n = row_count(new)
        if diagonal is not None and np.shape(diagonal) not in ((), (n,)):
            raise ValueError(f"diagonal must have shape ({n},); got {np.shape(diagonal)}.")
        if (self.kernel == "precomputed") != (diagonal is not None):
            raise ValueError(
                "diagonal, the values k(x, x), goes with a precomputed kernel, which needs it."
            )
        with float64():
            kernel, (rows, new) = self._choice().on(self.rows_, new)
            problem = Problem.planned(kernel, rows, self.route, min(n, NEW_ROWS_AT_ONCE))
            model = RidgeRegression(problem, self.totals_, tolerance=self.tolerance)
            model.set_ridge(self.ridge_)
            if diagonal is not None:
                variances = np.asarray(diagonal, float) - model.quadratic_forms(new.T)
            else:
                variances = posterior_variances(kernel, rows, new, model.quadratic_forms)
        return np.maximum(variances, 0)

    def _has_own_function(self) -> bool:
        return self.kernel is not None and not isinstance(self.kernel, str)

    def _probe(self) -> np.ndarray:
        return self._kernel_sums(take_rows(self.rows_, slice(8)))

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return state | {"kernel": Portable(self.kernel)} if self._has_own_function() else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        kernel = state["kernel"]  # `copy.copy` hands it over still wrapped
        super().__setstate__(
            state | {"kernel": kernel.value if isinstance(kernel, Portable) else kernel}
        )

    def save(self, path: str | Path) -> None:
        """Write the fitted model to a versioned, pickle-free file."""
        check_is_fitted(self, "dual_coef_")
        params, fitted = self.get_params(), dict(vars(self))
        if self._has_own_function():
            params["kernel"], fitted["probe"] = "kernel_fn", self._probe()
            if (network := layer_of(self.kernel)).is_plain:
                fitted["network"] = network
        write_model(Path(path), type(self).__name__, params, fitted)

    @classmethod
    def load(cls, path: str | Path, *, kernel: KernelArgument = None) -> Self:
        """Read a saved model. Pass its `kernel` again, unless that was made by stax alone."""
        name, params, fitted = read_model(Path(path))
        probe, network = fitted.pop("probe", None), fitted.pop("network", None)
        if kernel is None and network is not None:
            kernel = kernel_fn_of(network)
        if name != cls.__name__:
            raise ValueError(f"{path} holds an {name}, not an {cls.__name__}.")
        if (probe is None) != (kernel is None or isinstance(kernel, str)):
            raise ValueError(
                f"{path} was fitted {'without' if probe is None else 'with'} a kernel_fn or a "
                "model: pass kernel to match."
            )
        params.update({key: tuple(v) for key, v in params.items() if isinstance(v, list)})
        if probe is not None:
            params["kernel"] = kernel
        model = cls(**params)
        vars(model).update(fitted)
        if (
            probe is not None
            and not np.abs(model._probe() - probe).max() <= 1e-5 * np.abs(probe).max()
        ):
            raise ValueError(f"This kernel is not the one that {path} was fitted with.")
        return model
