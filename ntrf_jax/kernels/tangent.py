"""A model's empirical NTK as a `Kernel`: rows are embedded as their gradients' blocks."""

import dataclasses
import functools
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.checks import check_choice
from ntrf_jax.linalg.kernel import FeatureKernel, Kernel
from ntrf_jax.linalg.tiling import assemble, largest_tile, mirrored_lower, split_evenly
from ntrf_jax.models.base import Blocks, Derivative
from ntrf_jax.models.blocks import Block, gram_sum
from ntrf_jax.pytrees import Rows, pytree, row_count

Outputs = Literal["mean", "sum", "all"] | int | Sequence[int]
MAX_OUTPUTS = 10_000
_Totals = list[jax.Array | None]


@pytree
class BlockSum(FeatureKernel):
    """Σ_g weights_g K_g of the groups' kernels, or if `stacked` all of them, shape (groups, …)."""

    weights: jax.Array | None = None
    stacked: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, a: Blocks, b: Blocks | None) -> jax.Array:
        # Large blocks get a program each, which layers of one shape share.
        wide: _Totals = [None] * len(a)
        for group, blocks in enumerate(a):
            for i, block in enumerate(blocks):
                if not block.is_narrow:
                    wide[group] = _with_gram(wide[group], block, b[group][i] if b else None)
        return _with_narrow(self, wide, _narrow(a), b and _narrow(b))

    def among(self, a: Blocks) -> jax.Array:
        return self(a, None)

    def combined(self, totals: _Totals) -> jax.Array:
        """Weigh and add, or stack, a value of each group. None stands for zeros."""
        like = next(total for total in totals if total is not None)
        parts = [jnp.zeros_like(like) if total is None else total for total in totals]
        if self.weights is not None:
            parts = list(map(jnp.multiply, self.weights, parts))
        return jnp.stack(parts) if self.stacked else functools.reduce(jnp.add, parts)

    def diagonal(self, a: Blocks) -> jax.Array:
        return self.combined([_sum([block.squared_norms() for block in group]) for group in a])

    def feature_count(self, a: Blocks) -> int:
        """Return the length of φ, on which the cost of a product depends."""
        one = jnp.ones(row_count(a), jax.tree.leaves(a)[-1].dtype)
        return sum(jax.eval_shape(block.adjoint, one).size for group in a for block in group)

    def product(self, a: Blocks, vectors: jax.Array) -> jax.Array:
        own = vectors.astype(jax.tree.leaves(a)[-1].dtype)
        products = [_sum([block.product(own) for block in group]) for group in a]
        return self.combined(products).astype(vectors.dtype)


def _strip_rows() -> int:
    """Long strips spread the cost of writing gradients out over many pairs."""
    return 2 * largest_tile()


def _sum(terms: list[jax.Array]) -> jax.Array | None:
    return functools.reduce(jnp.add, terms) if terms else None


def _narrow(groups: Blocks) -> Blocks:
    return tuple(tuple(block for block in group if block.is_narrow) for group in groups)


def _with_gram(total: jax.Array | None, a: Block, b: Block | None) -> jax.Array:
    return _gram(a, b) if total is None else total + _gram(a, b)


@jax.jit
def _gram(a: Block, b: Block | None) -> jax.Array:
    return a.gram(b)


@jax.jit
def _with_narrow(kernel: BlockSum, wide: _Totals, a: Blocks, b: Blocks | None) -> jax.Array:
    def tile(a: Blocks, b: Blocks) -> jax.Array:
        return kernel.combined([gram_sum(p, q) if p else None for p, q in zip(a, b, strict=True)])

    parts = []
    if any(a):  # cutting two strips further would only copy them
        whole = b and max(row_count(a), row_count(b)) <= _strip_rows()
        parts.append(tile(a, b) if b and whole else assemble(tile, a, b))
    if any(total is not None for total in wide):
        parts.append(kernel.combined(wide) if b else mirrored_lower(kernel.combined(wide)))
    return functools.reduce(jnp.add, parts)


def as_hashable_outputs(outputs: Any) -> Outputs:
    """Return a list or an array of indices as a tuple, and any other value as it is."""
    return tuple(np.asarray(outputs).tolist()) if np.ndim(outputs) else outputs


def check_outputs(outputs: Outputs, k: int) -> None:
    """Require a way to combine k outputs, or the indices of some."""
    indices: tuple[Any, ...] = outputs if isinstance(outputs, tuple) else (outputs,)
    if not indices or any(not isinstance(i, Integral) or isinstance(i, bool) for i in indices):
        check_choice(outputs, "outputs, if it is not an index or a list,", ("mean", "sum", "all"))
        if outputs != "sum" and k > MAX_OUTPUTS:
            raise ValueError(
                f"The model has {k:,} outputs per row, and outputs={outputs!r} takes a backward "
                f"pass for each, up to {MAX_OUTPUTS:,}. Choose some with outputs=[i, j] or with "
                'call= in as_model, or pass outputs="sum".'
            )
    elif len(indices) > MAX_OUTPUTS:
        raise ValueError(f"outputs= takes up to {MAX_OUTPUTS:,} indices; got {len(indices):,}.")
    elif not all(-k <= int(index) < k for index in indices):
        raise ValueError(f"outputs={outputs} is out of range: the model has {k} per row.")


def cotangents_of(outputs: Outputs, k: int, first: int = 0, count: int | None = None) -> np.ndarray:
    """Return the combinations of k outputs to differentiate; of a mean, `count` from `first` on."""
    check_outputs(outputs, k)
    if outputs == "sum":
        return np.full((1, k), k**-0.5)
    if not isinstance(outputs, str):
        indices = np.reshape(outputs, (-1, 1)) % k
        return (indices == np.arange(k)) / len(indices) ** 0.5
    return np.eye(count or k, k, first) / (k**0.5 if outputs == "mean" else 1)


class TangentKernel(Kernel):
    """Σ_c ⟨∇(c · f)(a), ∇(c · f)(b)⟩ over the rows c of `cotangents`; if `paired`, of each pair."""

    costly = True

    def __init__(
        self,
        derivative: Derivative,
        cotangents: np.ndarray,
        *,
        paired: bool = False,
        stacked: bool = False,
        weights: np.ndarray | None = None,
    ) -> None:
        self.derivative, self.cotangents, self.paired = derivative, cotangents, paired
        self._sum = BlockSum(
            None if weights is None else jnp.asarray(weights, derivative.dtype), stacked
        )

    @property
    def entry_error(self) -> float:
        return float(jnp.finfo(self.derivative.exact_dtype).eps)

    def embed(self, x: Rows) -> Blocks:
        return self.derivative.tangent(x, self.cotangents, paired=self.paired).blocks

    @property
    def embedded(self) -> BlockSum:
        return self._sum

    def __call__(self, a: Blocks, b: Blocks) -> jax.Array:
        return self._sum(a, b)

    def row_bytes(self, x: Rows) -> int:
        return self.derivative.row_bytes(len(self.cotangents), paired=self.paired)

    def strip_size(self, n: int) -> int:
        most = _strip_rows() // (len(self.cotangents) if self.paired else 1)
        return n if n <= most else split_evenly(n, max(most, 8), 8)[1]
