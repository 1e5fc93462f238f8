"""Products with a PyTorch module's Jacobian. JΔ is the backward pass of the backward pass."""

# pyright: reportMissingImports=false

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntrf_jax.models.base import Arrays, Linear
from ntrf_jax.models.pytorch.modes import Widening
from ntrf_jax.models.pytorch.runner import Runner
from ntrf_jax.models.pytorch.tensors import as_tensors, use_exact_settings
from ntrf_jax.pytrees import Rows, row_count


class TorchLinear(Linear):
    """Keeps the graph of one batch."""

    def __init__(self, runner: Runner, x: Rows) -> None:
        self.weights, self.like = list(runner.weights.values()), runner.like
        # The fused kernels of attention have no second derivative.
        with runner.isolate_run(), sdpa_kernel(SDPBackend.MATH):
            outputs = runner.call(Widening(self.like.dtype), as_tensors(x, self.like))
            self.values = outputs.reshape(row_count(x), -1)

    @property
    def outputs(self) -> jax.Array:
        return _as_array(self.values)

    def _gradients(self, cotangents: torch.Tensor, *, create_graph: bool) -> Any:
        return torch.autograd.grad(
            self.values,
            self.weights,
            cotangents,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )

    @functools.cached_property
    def _backward(self) -> tuple[torch.Tensor, Any]:
        cotangents = torch.zeros_like(self.values, requires_grad=True)
        return cotangents, self._gradients(cotangents, create_graph=True)

    def push(self, delta: Arrays) -> jax.Array:
        with use_exact_settings(self.like.device):
            (cotangents, gradients), changes = self._backward, as_tensors(delta, self.like)
            used = [pair for pair in zip(gradients, changes, strict=True) if pair[0].requires_grad]
            outputs, vectors = zip(*used, strict=True)
            return _as_array(
                torch.autograd.grad(outputs, cotangents, vectors, retain_graph=True)[0]
            )

    def pull(self, cotangents: Any) -> Arrays:
        with use_exact_settings(self.like.device):
            gradients = self._gradients(as_tensors(cotangents, self.like), create_graph=False)
        return [_as_array(gradient.to_dense()) for gradient in gradients]


def _as_array(tensor: torch.Tensor) -> jax.Array:
    return jnp.asarray(tensor.numpy(force=True))
