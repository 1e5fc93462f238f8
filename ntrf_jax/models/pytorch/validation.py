"""Refuse a module that is random, whose rows interact, or whose weights cannot be followed."""

# pyright: reportMissingImports=false

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from ntrf_jax.checks import name_some
from ntrf_jax.models import independence
from ntrf_jax.models.pytorch.modes import Widening
from ntrf_jax.models.pytorch.runner import Runner
from ntrf_jax.models.pytorch.snapshot import SOURCES, find_leaves
from ntrf_jax.models.pytorch.tensors import as_tensors
from ntrf_jax.pytrees import Rows, row_count, take_rows

# The rows of a batch that are also run alone: more of them if each takes few bytes.
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _SAMPLE_BYTES = 6, 32, 2e7
_SHAPE_NODES = "View", "Squeeze", "Select", "Reshape", "Clone"


class _ReferenceCheckingMode(Widening):
    """Raises ValueError if the module reads a weight that autograd cannot trace to the snapshot.

    `original_names` maps the `id` of each parameter of the user's module to its name.
    """

    def __init__(self, runner: Runner, original_names: Mapping[int, str]) -> None:
        super().__init__(runner.like.dtype)
        self._weight_ids = set(map(id, runner.weights.values()))
        self._weight_names = {n for n, p in runner.caller.named_parameters() if p.requires_grad}
        self._original_names, self._visited = original_names, set[Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, torch.Tensor | tuple) and not isinstance(result, torch.Size):
            for argument in (*args, *(kwargs or {}).values()):
                for item in argument if isinstance(argument, list | tuple) else [argument]:
                    if isinstance(item, torch.Tensor):
                        self._check_tensor(item)
        return result

    def _check_tensor(self, tensor: torch.Tensor) -> None:
        if sources := sorted(self._weight_names.intersection(getattr(tensor, SOURCES, ()))):
            names = name_some([name.removeprefix("module.") for name in sources])
            raise ValueError(
                f"The module reads a stored tensor of shape {tuple(tensor.shape)} that was "
                f"computed from {names} before as_model, so that gradient would be lost. Compute "
                "the tensor in forward, or reset it before as_model."
            )
        for leaf in (tensor, *find_leaves(tensor, self._visited)):
            is_weight = isinstance(leaf, torch.nn.Parameter) and leaf.requires_grad
            if not is_weight or id(leaf) in self._weight_ids:
                continue
            if name := self._original_names.get(id(leaf)):
                raise ValueError(
                    f"The module reaches {name} through a reference that as_model cannot copy, "
                    "such as an object in a global variable. Access that layer through self."
                )
            raise ValueError(
                f"The module uses a Parameter of shape {tuple(leaf.shape)} that is not in "
                "module.parameters(), so the kernel would omit it. Register its layer as an "
                "attribute or in a ModuleList, or freeze it with requires_grad_(False)."
            )


class Validator:
    """Checks a snapshot on the user's inputs."""

    def __init__(self, runner: Runner, original_names: Mapping[int, str]) -> None:
        self.runner, self.original_names = runner, original_names
        self.is_probability = False
        # A last layer of zeros would make the outputs of any model look independent.
        self._stand_ins = {
            name: as_tensors(independence.stand_in(jax.ShapeDtypeStruct(p.shape, float), 0), p)
            for name, p in runner.caller.named_parameters()
            if p.is_floating_point() and not p.any()
        }

    def check_inputs(self, x: Rows) -> None:
        """Compare the outputs for `x` as one batch with those for single rows.

        Raises:
            ValueError: if they differ, or if the module is random.
        """
        probes = independence.probe_rows(x)
        self._detect_input_gradients(probes)
        row_bytes = self._check_batch(probes, independence.PROBE_ROWS)
        weight_bytes = sum(weight.nbytes for weight in self.runner.caller.parameters())
        affordable = _SAMPLE_BYTES // (row_bytes + weight_bytes)
        sample_size = int(np.clip(affordable, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
        for batch in independence.split_into_batches(x, row_bytes):
            self._check_batch(batch, sample_size)

    def _detect_input_gradients(self, probes: Rows) -> None:
        """Set the runner's flags for a module that differentiates with respect to its inputs."""
        runner = self.runner
        mode = _ReferenceCheckingMode(runner, self.original_names)
        with torch.random.fork_rng(devices=[]):
            state = torch.get_rng_state()
            try:
                outputs = self._run_module(mode, probes, requires_grad=True)
            except RuntimeError:
                if not mode.has_called_autograd or runner.inputs_require_grad:
                    raise
                runner.inputs_require_grad = True
                outputs = self._run_module(mode, probes, requires_grad=True)
            if not torch.equal(state, torch.get_rng_state()):
                raise ValueError(independence.RANDOM)
        runner.differentiates_inputs |= mode.has_called_autograd
        self.is_probability = _ends_in_sigmoid(outputs) or independence.is_distribution(
            outputs.numpy(force=True)
        )

    def _run_module(self, mode: Widening, x: Rows, *, requires_grad: bool) -> torch.Tensor:
        runner = self.runner
        with runner.isolate_run(), torch.set_grad_enabled(requires_grad):
            outputs = runner.call(mode, as_tensors(x, runner.like), self._stand_ins)
        if not outputs.is_floating_point() or not outputs.numel():
            raise ValueError(f"The model must return real numbers; got {outputs.dtype}.")
        return outputs

    def _check_batch(self, batch: Rows, sample_size: int) -> float:
        """Return the bytes that the module computed for each row."""
        runner, indices = self.runner, independence.select_diverse_rows(batch, sample_size)
        mode = _ReferenceCheckingMode(runner, self.original_names)

        def compute_outputs(mode: Widening, x: Rows) -> np.ndarray:
            outputs = self._run_module(mode, x, requires_grad=runner.differentiates_inputs)
            return outputs.numpy(force=True)

        with torch.random.fork_rng(devices=[]), _explain_batch_norm_error():
            together = compute_outputs(mode, batch)
            alone = [
                compute_outputs(Widening(runner.like.dtype), take_rows(batch, slice(i, i + 1)))
                for i in indices
            ]
        for outputs in alone:
            independence.check_batch_shape(together.shape, row_count(batch), outputs.size)
        independence.check_independent(
            together[indices], np.stack(alone), torch.finfo(runner.like.dtype).eps, len(together)
        )
        return mode.bytes / len(together)


@contextlib.contextmanager
def _explain_batch_norm_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" in str(error):  # one row, in training mode
            raise ValueError(independence.DEPENDENT) from error
        raise


def _ends_in_sigmoid(outputs: torch.Tensor) -> bool:
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_SHAPE_NODES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")
