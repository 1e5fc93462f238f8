"""Run the snapshot of a module as a pure function of its inputs."""

# pyright: reportMissingImports=false

import contextlib
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

from ntrf_jax.models.pytorch.modes import Widening
from ntrf_jax.models.pytorch.tensors import use_exact_settings
from ntrf_jax.models.rows import called, one_output
from ntrf_jax.pytrees import Rows

Call = Callable[[Any, Rows], Any]

# A copy of a module shares these with the original, or they hold no state of the module.
_SHARED_TYPES = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.Tensor)


class Caller(torch.nn.Module):
    """The user's module together with `call`, so that both are copied as one."""

    def __init__(self, module: torch.nn.Module, call: Call | None) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x: Rows) -> torch.Tensor:
        if self.call is not None:
            return one_output(self.call(self.module, x))
        # torch.compile's wrapper hides the signature.
        forward = getattr(self.module, "_orig_mod", self.module).forward
        return one_output(called(self.module, forward, x))


class Runner:
    """Calls a `Caller` whose floating-point weights all have one dtype.

    Attributes:
        weights: the trainable parameters, by their index among all the parameters.
        like: a tensor with the working dtype and device.
        differentiates_inputs: whether the module calls `torch.autograd.grad`.
        inputs_require_grad: whether it leaves `x.requires_grad_()` to its caller.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.weights = {i: p for i, p in enumerate(caller.parameters()) if p.requires_grad}
        self.like = next(iter(self.weights.values())).detach()
        self.differentiates_inputs = self.inputs_require_grad = False
        self._initial_state = [(item, item.copy()) for item in _find_containers(caller)]

    @contextlib.contextmanager
    def isolate_run(self) -> Iterator[None]:
        """Use exact settings, and afterwards discard what the module stored in its attributes.

        A cached function of the weights would otherwise be a constant in the next run.
        """
        try:
            with use_exact_settings(self.like.device):
                yield
        finally:
            for container, initial in self._initial_state:
                if _get_member_ids(container) != _get_member_ids(initial):
                    container.clear()
                    (container.update if isinstance(container, dict) else container.extend)(initial)

    def call(
        self, mode: Widening, x: Rows, weights: dict[str, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Return the outputs for the tensors `x` under `mode`, with `weights` replaced by name."""

        def copy_input(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.clone()  # the module may change it in place
            if self.inputs_require_grad and tensor.is_floating_point():
                tensor.requires_grad_()
            return tensor

        with mode:
            inputs = jax.tree.map(copy_input, x)
            if weights:
                outputs = torch.func.functional_call(self.caller, weights, (inputs,))
            else:
                outputs = self.caller(inputs)
        return outputs.clone()  # it may be an input's `.grad`, to which a backward pass adds

    def compute_gradients(
        self, outputs: torch.Tensor, cotangents: torch.Tensor
    ) -> dict[int, torch.Tensor]:
        """Return the gradients of cotangents · outputs, for those weights that have one."""
        self._clear_gradients()  # the module may have called `backward` itself
        if outputs.requires_grad:
            outputs.backward(cotangents, retain_graph=True)  # `grad` refuses reentrant checkpoints
        gradients = {i: w.grad.to_dense() for i, w in self.weights.items() if w.grad is not None}
        self._clear_gradients()
        return gradients

    def _clear_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None


def _find_containers(caller: Caller) -> Iterator[Any]:
    """Yield each dict and list in which the module could store something."""
    stack, visited = list[Any]([vars(caller)]), set[int]()
    while stack:
        if id(item := stack.pop()) in visited:
            continue
        visited.add(id(item))
        if isinstance(item, dict):
            yield item
            stack.extend(value for key, value in item.items() if "hooks" not in str(key))
        elif isinstance(item, list):
            yield item
            stack.extend(item)
        elif hasattr(item, "__dict__") and not isinstance(item, _SHARED_TYPES):
            stack.append(vars(item))


def _get_member_ids(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))
