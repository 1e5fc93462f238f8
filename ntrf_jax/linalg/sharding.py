"""Spread a kernel's tiles over devices and hosts with JAX's own sharding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ntrf_jax.compat.xla import materialize
from ntrf_jax.linalg.operator import (
    Index,
    LazyKernel,
    Operator,
    tile_product,
    triangle,
    with_idle_pairs,
)
from ntrf_jax.pytrees import pytree, static

AXIS = "shares"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def flat_mesh(mesh: Mesh) -> Mesh:
    """Return the devices of any mesh along one automatic axis."""
    return Mesh(mesh.devices.ravel(), (AXIS,))


def place(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Lay out over the mesh values that every process holds whole."""

    def place_leaf(leaf: Any) -> jax.Array:
        host = np.asarray(leaf)
        return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), host.__getitem__)

    return jax.tree.map(place_leaf, tree)


def to_host(array: Any) -> np.ndarray:
    """Return a whole array on every process. With several processes, all must call it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def least_of_processes(value: float, mesh: Mesh | None) -> float:
    """Agree on a number, such as free memory, so that all processes take the same path."""
    if mesh is None or jax.process_count() == 1:
        return value
    return float(multihost_utils.process_allgather(np.float32(value)).min())


def per_device(
    function: Callable[..., Any], mesh: Mesh, *specs: PartitionSpec, out: PartitionSpec = SPLIT
) -> Any:
    """Run a function on each device's share of its arguments."""
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)


@pytree
class ShardedKernel(Operator):
    """Each device computes, and may store, an equal share of the triangle's tiles.

    The rows are on every device, and their strips must divide evenly among the devices.
    """

    lazy: LazyKernel
    pairs: jax.Array
    tiles: jax.Array | None
    mesh: Mesh = static()

    @staticmethod
    def of(lazy: LazyKernel, mesh: Mesh) -> "ShardedKernel":
        pairs = with_idle_pairs(triangle(lazy.grid[0]), mesh.size)
        return ShardedKernel(place(lazy, mesh, WHOLE), place(pairs, mesh, SPLIT), None, mesh)

    @property
    def grid(self) -> tuple[int, int]:
        return self.lazy.grid

    def tile(self, i: Index, j: Index) -> jax.Array:
        return self.lazy.tile(i, j)

    def product(self, vectors: jax.Array) -> jax.Array:
        def share(
            lazy: LazyKernel, pairs: jax.Array, tiles: jax.Array | None, vectors: jax.Array
        ) -> jax.Array:
            def tile(k: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
                return lazy.tile(i, j) if tiles is None else tiles[k]

            return lax.psum(tile_product(tile, pairs, vectors, lazy.grid), AXIS)

        summed = per_device(share, self.mesh, WHOLE, SPLIT, SPLIT, WHOLE, out=WHOLE)
        return summed(self.lazy, self.pairs, self.tiles, vectors)

    def columns(self, indices: jax.Array) -> jax.Array:
        share = per_device(LazyKernel.columns_in, self.mesh, WHOLE, SPLIT, WHOLE)
        return share(self.lazy, jnp.arange(self.grid[0]), indices)

    def diagonal(self) -> jax.Array:
        share = per_device(LazyKernel.diagonal_in, self.mesh, WHOLE, SPLIT)
        return share(self.lazy, jnp.arange(self.grid[0]))

    def stored(self) -> "ShardedKernel":
        """Return the kernel with each device's tiles kept on that device."""
        return ShardedKernel(
            self.lazy, self.pairs, _own_tiles(self.lazy, self.pairs, self.mesh), self.mesh
        )


@functools.partial(jax.jit, static_argnames="mesh")
def _own_tiles(lazy: LazyKernel, pairs: jax.Array, mesh: Mesh) -> jax.Array:
    def share(lazy: LazyKernel, pairs: jax.Array) -> jax.Array:
        return lax.map(lambda pair: materialize(lambda: lazy.tile(*pair), pair[0]), pairs)

    return per_device(share, mesh, WHOLE, SPLIT)(lazy, pairs)
