"""A stax network's kernel on the fused path, as a `Kernel` that embeds each row once."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.xla import matmul
from ntrf_jax.devices import on_cpu
from ntrf_jax.kernels.fused.lines import Line, Row
from ntrf_jax.kernels.fused.steps import Own, Pair, sides_of
from ntrf_jax.kernels.fused.tiles import Tiles
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.tiling import largest_tile, split_evenly
from ntrf_jax.memory import WORTH_CHECKING, require_memory
from ntrf_jax.pytrees import compiled, tree_bytes

_BYTES_PER_ENTRY = 48
# A strip's tile has about this many pairs of positions, counted for every step: a few seconds.
_TILE_ENTRIES = {"cpu": 4e9, "other": 4e11}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FusedKernel(Kernel):
    """Use it with float64 enabled."""

    tiles: Tiles

    def check_fits(self) -> None:
        """Refuse rows whose pairs of positions cannot fit in memory."""
        plan = self.tiles.plan
        size = _BYTES_PER_ENTRY * plan.entries * self.tiles.threads
        if plan.keeps_pairs and size > WORTH_CHECKING:
            require_memory(size, f"Pooling a grid of {plan.grid}", "Use smaller images.")

    @property
    def costly(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return bool(self.tiles.plan.grid)

    @compiled
    def embed(self, x: jax.Array) -> Row:
        plan, (wide, narrow) = self.tiles.plan, self.tiles.dtypes

        def of_row(given: jax.Array) -> Row:
            x, pair = given.astype(wide), None
            if plan.needs_own_pairs:
                flat = x.reshape(-1, plan.channels)
                pair = Pair(matmul(flat, flat.T).reshape(2 * plan.grid) / plan.channels, None)
            own, head = sides_of(plan.head, Own(jnp.mean(x * x, axis=-1), pair), narrow)
            tail = sides_of(plan.tail, own, narrow)[1]
            if not plan.grid:
                return Row(given, head, tail)
            channels, head = jax.tree.map(Line(plan).laid_out, (jnp.moveaxis(x, -1, 0), head))
            return Row(channels, head, tail)

        rows = x.reshape(len(x), *plan.grid, plan.channels)
        if plan.needs_own_pairs:
            return lax.map(jax.checkpoint(of_row), rows, batch_size=self.tiles.pairs_at_once)
        return jax.vmap(of_row)(rows)

    @property
    def embedded(self) -> Tiles:
        return self.tiles

    def __call__(self, a: Row, b: Row) -> jax.Array:
        return self.tiles(a, b)

    def row_bytes(self, x: jax.Array) -> int:
        return tree_bytes(
            jax.eval_shape(self.embed, jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype))
        )

    def strip_size(self, n: int) -> int:
        plan, device = self.tiles.plan, "cpu" if on_cpu() else "other"
        rows = math.sqrt(_TILE_ENTRIES[device] / (plan.entries * plan.depth))
        return split_evenly(n, int(np.clip(rows, 2, 8 * largest_tile())))[1]
