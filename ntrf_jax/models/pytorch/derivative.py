"""Per-example gradients of a PyTorch module: by `torch.func` where it can, else row by row."""

# pyright: reportMissingImports=false

import collections
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ntrf_jax.linalg.kernel import EmbeddingChanged
from ntrf_jax.models.base import Derivative, Linear, Tangent, chunk_size
from ntrf_jax.models.pytorch.linear import TorchLinear
from ntrf_jax.models.pytorch.modes import Finding, Path, Tapping, Widening
from ntrf_jax.models.pytorch.runner import Runner
from ntrf_jax.models.pytorch.tensors import as_arrays, as_tensors, use_exact_settings
from ntrf_jax.models.recipes import Plan, PlanOptions, Recording, build_blocks, plan_blocks
from ntrf_jax.models.uses import Product, Use
from ntrf_jax.pytrees import Rows, row_count, take_rows, tree_bytes

Recorded = tuple[Any, Recording]
"""The outputs and the recording of some rows, as tensors."""

# After this many different paths in a chunk, the other rows are taken one by one.
_PATHS = 4


def _bias(use: Use) -> int | None:
    return use.bias if isinstance(use, Product) else None


def _unbiased(use: Use) -> Use:
    return dataclasses.replace(use, bias=None) if isinstance(use, Product) else use


class TorchDerivative(Derivative):
    """`group_of` numbers the groups of the runner's weights, and `x` holds example inputs."""

    def __init__(
        self,
        runner: Runner,
        group_of: Mapping[int, int],
        x: Rows,
        options: PlanOptions,
        *,
        vectorized: bool = True,
    ) -> None:
        self.runner, self.group_of, self.options = runner, group_of, options
        self.weights, self.like, self.vectorized = runner.weights, runner.like, vectorized
        self.names = [name for name, _ in runner.caller.named_parameters()]
        self.dtype = self.exact_dtype = self.like.new_empty(0).numpy(force=True).dtype
        self.first = as_tensors(take_rows(x, slice(1)), self.like)
        # A module's own call of autograd uses each weight again, where no mode sees it.
        excluded = self.weights if runner.differentiates_inputs else options.general
        try:
            self._survey({i: w for i, w in self.weights.items() if i not in excluded})
        except RuntimeError:  # a checkpoint that runs its layers again does not expect taps
            self._survey({})

    def replan(self, options: PlanOptions) -> "TorchDerivative":
        """Return the derivative with further weights on the general path."""
        general = self.options.general | options.general
        derivative = TorchDerivative(
            self.runner,
            self.group_of,
            as_arrays(self.first),
            options._replace(general=general),
            vectorized=self.vectorized,
        )
        derivative.returns_probabilities = self.returns_probabilities
        return derivative

    def _survey(self, candidates: Mapping[int, torch.Tensor]) -> None:
        """Plan the blocks from the first row. Only the `candidates` may have factors."""
        mode = Finding(
            self.like.dtype, candidates, {i: w for i, w in candidates.items() if w.ndim == 1}
        )
        with self.runner.isolate_run():
            outputs = self.runner.call(mode, self.first).reshape(-1)
            reached = self._backward(mode, outputs, torch.ones_like(outputs))[1]
        counts = collections.Counter(map(_bias, mode.uses.values()))
        shared = {bias for bias in counts if counts[bias] > 1 or bias in reached}
        shared |= {use.view.weight for use in mode.uses.values()}
        uses = [_unbiased(use) if _bias(use) in shared else use for use in mode.uses.values()]
        # A weight that this row does not reach may serve another, which `_of_one` would notice.
        others = {*reached, *filter(lambda bias: bias is not None, counts)}
        self.options = self.options._replace(general=frozenset(self.weights.keys() - candidates))
        self.plan = plan_blocks(uses, others, self.group_of, self.options)
        calls = {number: list(mode.uses)[number] for number in self.plan.recorded}
        self.path = Path(mode.decisions, mode.calls, calls)
        self.working_bytes, self.output_count = mode.bytes, len(outputs)
        self.taps = {number: mode.taps[call].detach() for number, call in calls.items()}
        self.inputs = {number: mode.inputs[call] for number, call in calls.items()}

    def _backward(
        self, mode: Finding, outputs: torch.Tensor, cotangent: torch.Tensor
    ) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
        """Return the gradients of the taps, by call, and of those weights that get any."""
        for tap in mode.taps.values():
            tap.grad = None
        gradients = self.runner.compute_gradients(outputs, cotangent)
        taps = {c: torch.zeros_like(t) if t.grad is None else t.grad for c, t in mode.taps.items()}
        return taps, gradients

    def _of_one(self, row: Rows, cotangents: torch.Tensor) -> tuple[Recorded, Path]:
        """Record a batch of one row by plain autograd, and check that the plan holds for it."""
        plan, general = self.plan, [weight for weight, _ in self.plan.general]
        uses = [plan.uses[number] for number in self.taps]
        factored = {use.view.weight: self.weights[use.view.weight] for use in uses}
        biases = {r.bias: self.weights[r.bias] for r in plan.recipes if r.bias is not None}
        mode = Finding(self.like.dtype, factored, biases)
        with self.runner.isolate_run():
            outputs = self.runner.call(mode, row).reshape(-1)
            results = [self._backward(mode, outputs, cotangent) for cotangent in cotangents]
        found = [(_unbiased(use), mode.taps[call].shape) for call, use in mode.uses.items()]
        planned = [
            (_unbiased(u), tap.shape) for u, tap in zip(uses, self.taps.values(), strict=True)
        ]
        taken = list(map(_bias, mode.uses.values()))
        if (
            found != planned
            or taken != [_bias(plan.uses[i]) if i in plan.biased else None for i in self.taps]
            or (mode.has_called_autograd and uses)
            or not set(general).issuperset(results[0][1])
        ):
            self._survey({})  # rows use different weights, as in a mixture of experts
            raise EmbeddingChanged
        calls = dict(zip(self.taps, mode.uses, strict=True))
        zeros = {i: torch.zeros_like(self.weights[i]) for i in general if i not in results[0][1]}
        recording = Recording(
            {number: mode.inputs[call] for number, call in calls.items()},
            {},
            {
                number: torch.stack([taps[call] for taps, _ in results])
                for number, call in calls.items()
            },
            [torch.stack([(zeros | weights)[i] for _, weights in results]) for i in general],
        )
        recorded = jax.tree.map(lambda tensor: tensor.detach()[None], (outputs, recording))
        return recorded, Path(mode.decisions, mode.calls, calls)

    def _of_many(self, rows: Rows, cotangents: torch.Tensor, path: Path) -> tuple[Recorded, Any]:
        """Record rows along a path by vmap, and say which of them really take it."""
        names = [self.names[weight] for weight, _ in self.plan.general]
        weights = [self.weights[weight].detach() for weight, _ in self.plan.general]
        leaves, structure = jax.tree.flatten(rows)

        def of_row(*row: torch.Tensor) -> tuple[Recorded, torch.Tensor]:
            def run(
                weights: list[torch.Tensor], taps: dict[int, torch.Tensor], zero: torch.Tensor
            ) -> tuple[Any, Any]:
                batch = jax.tree.unflatten(structure, [leaf[None] for leaf in row])
                by_call = {path.calls[number]: tap for number, tap in taps.items()}
                mode = Tapping(self.like.dtype, by_call, path.decisions, zero)
                by_name = dict(zip(names, weights, strict=True))
                outputs = self.runner.call(mode, batch, by_name).reshape(-1)
                if mode.calls != path.call_count:
                    raise RuntimeError("The module takes another path under vmap.")
                return outputs, (
                    {i: mode.inputs[call] for i, call in path.calls.items()},
                    mode.agrees,
                )

            results: Any = torch.func.vjp(
                run, weights, self.taps, self.like.new_zeros(()), has_aux=True
            )
            outputs, pull, (inputs, agrees) = results
            gradients, backward, _ = torch.func.vmap(pull)(cotangents)
            return (outputs, Recording(inputs, {}, backward, gradients)), agrees

        with self.runner.isolate_run(), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.func.vmap(of_row)(*leaves)

    def _recorded(self, rows: Rows, cotangents: torch.Tensor) -> Recorded:
        """Take together the rows that go the same way as the first of those that are left."""
        left, parts, path = np.arange(row_count(rows)), [], self.path
        for turn in itertools.count():
            if self.path.decisions or not self.vectorized:
                recorded, path = self._of_one(take_rows(rows, left[:1]), cotangents)
                parts, left = [*parts, (left[:1], recorded)], left[1:]
            if len(left) and self.vectorized and turn < _PATHS:
                try:
                    recorded, agrees = self._of_many(take_rows(rows, left), cotangents, path)
                except Exception:  # vmap cannot do it. If autograd cannot either, that will raise.
                    self.vectorized = False
                    continue
                if (agrees := agrees.numpy(force=True)).all() and not parts:
                    return recorded
                parts, left = [*parts, (left[agrees], take_rows(recorded, agrees))], left[~agrees]
            if not len(left):
                break
        order = np.argsort(np.concatenate([numbers for numbers, _ in parts]))
        return jax.tree.map(lambda *each: torch.cat(each)[order], *(part for _, part in parts))

    def record_factors(self, x: Rows, cotangents: np.ndarray) -> tuple[np.ndarray, Recording]:
        """Return the outputs and the recording of rows that fit in memory, as NumPy arrays."""
        with use_exact_settings(self.like.device):
            outputs, recording = as_arrays(self._recorded(*as_tensors((x, cotangents), self.like)))
        ones = dict.fromkeys(self.plan.biased, np.ones(len(outputs), outputs.dtype))
        return outputs, recording._replace(constants=ones)

    def tangent(self, x: Rows, cotangents: np.ndarray, *, paired: bool = False) -> Tangent:
        n, whole = row_count(x), None
        general = sum(self.weights[weight].nbytes for weight, _ in self.plan.general)
        weight_bytes = sum(weight.nbytes for weight in self.runner.caller.parameters())
        # The recording is copied twice on its way to the blocks.
        size = chunk_size(
            n, 3 * (1 + len(cotangents)) * (self.working_bytes + general), weight_bytes
        )
        for start in np.minimum(np.arange(0, n, size), n - size).tolist():
            recorded = self.record_factors(take_rows(x, slice(start, start + size)), cotangents)
            part = _tangent(self.plan, paired, *recorded)
            if size == n:
                return part
            whole = _placed(_zeros_for(part, n) if whole is None else whole, part, start)
            jax.block_until_ready(whole)  # so that PyTorch and XLA take turns on the cores
        assert whole is not None
        return whole

    def linear(self, x: Rows) -> Linear:
        return TorchLinear(self.runner, x)

    def outputs(self, x: Rows) -> jax.Array:
        n, parts = row_count(x), []
        size = chunk_size(n, self.working_bytes, 0)
        for start in range(0, n, size):
            batch = as_tensors(take_rows(x, slice(start, start + size)), self.like)
            with (
                self.runner.isolate_run(),
                torch.set_grad_enabled(self.runner.differentiates_inputs),
            ):
                parts.append(as_arrays(self.runner.call(Widening(self.like.dtype), batch)))
        return jnp.asarray(np.concatenate(parts).reshape(n, -1))

    @property
    def linear_bytes(self) -> int:
        return 2 * self.working_bytes  # the backward pass has a graph too

    def row_bytes(self, count: int, *, paired: bool = False) -> int:
        def like(leading: tuple[int, ...], tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
            dtype = self.dtype if tensor.is_floating_point() else np.int32
            return jax.ShapeDtypeStruct((*leading, *tensor.shape), dtype)

        recording = Recording(
            {number: like((1,), inputs) for number, inputs in self.inputs.items()},
            dict.fromkeys(self.plan.biased, jax.ShapeDtypeStruct((1,), self.dtype)),
            {number: like((1, count), tap) for number, tap in self.taps.items()},
            [like((1, count), self.weights[weight]) for weight, _ in self.plan.general],
        )
        outputs = like((1,), self.like.new_empty(0))
        return tree_bytes(_tangent.eval_shape(self.plan, paired, outputs, recording))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tangent(plan: Plan, paired: bool, outputs: jax.Array, recording: Recording) -> Tangent:
    return Tangent(outputs, build_blocks(plan, recording, paired))


@functools.partial(jax.jit, static_argnums=1)
def _zeros_for(part: Tangent, n: int) -> Tangent:
    size = len(part.outputs)
    return jax.tree.map(lambda a: jnp.zeros((n * len(a) // size, *a.shape[1:]), a.dtype), part)


@functools.partial(jax.jit, donate_argnums=0)
def _placed(whole: Tangent, part: Tangent, start: int) -> Tangent:
    def write(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(a, b, start * (len(b) // len(part.outputs)), 0)

    return jax.tree.map(write, whole, part)
