"""Conversion of arrays to tensors, and the global settings under which PyTorch runs."""

# pyright: reportMissingImports=false

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ntrf_jax.pytrees import Rows, is_traced


@contextlib.contextmanager
def use_exact_settings(device: torch.device) -> Iterator[None]:
    """Run eagerly, with gradients and at full precision. Restore the caller's settings on exit."""
    # Setting the stance would import Dynamo. If it is not loaded, nothing is compiled.
    has_dynamo = "torch._dynamo" in sys.modules
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager") if has_dynamo else contextlib.nullcontext(),
        _use_ieee_float32(),
    ):
        yield


@contextlib.contextmanager
def _use_ieee_float32() -> Iterator[None]:
    backends: Any = torch.backends
    operations = (
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.rnn,
    )
    with contextlib.ExitStack() as stack:
        # cuDNN rounds to TF32, and has no recurrent backward pass in evaluation mode.
        stack.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
        backends.cudnn.enabled = False
        for operation in operations:
            stack.callback(_restore_precision, operation, operation.fp32_precision)
        # The older setting cannot be read once it conflicts with the per-operation ones.
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    """Restore `precision`, by inheritance from the parent setting if that gives the same value."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


def check_not_traced(x: Rows) -> None:
    """Raise TypeError if JAX is tracing `x`."""
    if is_traced(x):
        raise TypeError("A PyTorch model runs outside JAX, so not under jit, vmap or grad.")


def as_tensors(x: Rows, like: torch.Tensor) -> Rows:
    """Return copies of rows, with real numbers in the type of `like` and on its device."""
    check_not_traced(x)

    def convert_leaf(leaf: Any) -> torch.Tensor:
        if jnp.issubdtype(leaf.dtype, np.floating):
            array = np.array(leaf, np.promote_types(leaf.dtype, np.float32))
            return torch.from_numpy(array).to(like)
        return torch.from_numpy(np.array(leaf)).to(like.device)

    return jax.tree.map(convert_leaf, x)


def as_arrays(tensors: Any) -> Any:
    """Return a pytree of tensors as NumPy arrays."""
    return jax.tree.map(lambda tensor: tensor.numpy(force=True), tensors)
