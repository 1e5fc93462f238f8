"""Watch a module's calls as it runs, and tap those whose weight has factors."""

# pyright: reportMissingImports=false

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from ntrf_jax.models.pytorch.calls import READERS, recorded_input
from ntrf_jax.models.uses import Product, Use, View

_CASTS = torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16
_AUTOGRAD_CALLS = torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward
_REQUIRES_GRAD_SETTERS = (
    torch.Tensor.requires_grad_,
    vars(torch._C.TensorBase)["requires_grad"].__set__,
)
_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"


class Widening(TorchFunctionMode):
    """Keeps every floating tensor in `dtype` or wider, whatever the module casts or creates.

    It also counts the calls that `READERS` know and the bytes of all results, and notes each
    branch that the module takes on a tensor and whether it calls autograd itself.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.calls, self.bytes = dtype, 0, 0
        self.decisions: list[bool] = []
        self.has_called_autograd = False

    def _wide(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            return value
        if dtype.itemsize >= self.dtype.itemsize:
            return value
        return self.dtype if dtype is value else value.to(self.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for device_type in _AUTOCAST_DEVICES:
            # The module's own `with torch.autocast(...)` restores the setting when it exits.
            if torch.is_autocast_enabled(device_type):
                torch.set_autocast_enabled(device_type, False)
        if func in _AUTOGRAD_CALLS:
            self.has_called_autograd = True
            return func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:  # its projections are calls within it
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func is torch.Tensor.__bool__:
            return self.decided(args[0])
        if func in _CASTS:
            return args[0].to(self.dtype)
        if func is torch.Tensor.view:  # which may reinterpret bits
            return func(*args, **kwargs)
        args, kwargs = tuple(map(self._wide, args)), {k: self._wide(v) for k, v in kwargs.items()}
        if func in READERS and torch.is_grad_enabled():
            self.calls += 1
            result = self.known_call(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self.bytes += result.numel() * result.element_size() * (not result._is_view())
            return self._wide(result)
        return result

    def known_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def decided(self, condition: torch.Tensor) -> bool:
        self.decisions.append(bool(condition))
        return self.decisions[-1]


class Path(NamedTuple):
    """One row's way through a module: its branches, its number of calls, and each use's call."""

    decisions: list[bool]
    call_count: int
    calls: dict[int, int]


class Tapping(Widening):
    """Adds given taps to the results of calls, by their numbers, and keeps their inputs.

    vmap cannot branch, so all rows take the given `decisions`. `agrees` says whether they would.
    `torch.func` also forbids `requires_grad_`, so that adds `tracked_zero` in its place.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        taps: Mapping[int, torch.Tensor],
        decisions: Sequence[bool],
        tracked_zero: torch.Tensor,
    ) -> None:
        super().__init__(dtype)
        self._tracked_zero = tracked_zero
        self.taps, self.inputs = taps, dict[int, torch.Tensor]()
        self._ahead, self.agrees = list(decisions), torch.tensor(True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REQUIRES_GRAD_SETTERS and all((*args[1:], *(kwargs or {}).values())):
            try:
                return func(*args, **(kwargs or {}))  # which torch.func itself may call
            except RuntimeError:
                return args[0] if args[0].requires_grad else args[0].add_(self._tracked_zero)
        return super().__torch_function__(func, types, args, kwargs)

    def decided(self, condition: torch.Tensor) -> bool:
        decision = self._ahead.pop(0)
        self.agrees = self.agrees & (condition.reshape(()).bool() == decision)
        return decision

    def known_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, reader = func(*args, **kwargs), READERS[func]
        if self.calls not in self.taps:
            return result
        self.inputs[self.calls] = recorded_input(reader, reader.arguments(args, kwargs))
        return result + self.taps[self.calls]


class Finding(Widening):
    """Finds the uses of `weights`, taps them, and cuts the weight off from autograd there.

    A weight that still gets a gradient is therefore used in some other way too. `biases` are cut
    off likewise, where they are added within a product at one position.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        weights: Mapping[int, torch.Tensor],
        biases: Mapping[int, torch.Tensor],
    ) -> None:
        super().__init__(dtype)
        self._weights, self._biases = ({id(t): i for i, t in d.items()} for d in (weights, biases))
        self.uses: dict[int, Use] = {}
        self.inputs: dict[int, torch.Tensor] = {}
        self.taps: dict[int, torch.Tensor] = {}

    def known_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reader = READERS[func]
        given = reader.arguments(args, kwargs)
        weight, bias = given[reader.weight], given.get("bias")
        number = self._weights.get(id(weight if weight._base is None else weight._base))
        if number is None or not weight.requires_grad or 0 in weight.stride():
            return func(*args, **kwargs)
        if _is_being_differentiated(given[reader.input]):
            return func(*args, **kwargs)
        cut = {reader.weight: weight.detach()}
        if (
            func is functional.linear
            and bias is not None
            and id(bias) in self._biases
            and bias.shape == weight.shape[:1]
            and given["input"].numel() == weight.shape[-1]
        ):
            cut["bias"] = bias.detach()
        result = _with_arguments(func, reader.names.split(), args, kwargs, cut)
        view = View(number, weight.storage_offset(), tuple(weight.shape), weight.stride())
        use = reader.use(given, view, result.shape) if result.numel() else None
        if use is None:
            return func(*args, **kwargs)
        if "bias" in cut and isinstance(use, Product):
            use = dataclasses.replace(use, bias=self._biases[id(bias)])
        self.uses[self.calls], self.inputs[self.calls] = use, recorded_input(reader, given)
        self.taps[self.calls] = torch.zeros_like(result, requires_grad=True)
        return result + self.taps[self.calls]


def _is_being_differentiated(tensor: torch.Tensor) -> bool:
    """Whether the module itself applies `torch.func` or forward-mode autodiff to `tensor`.

    The derivative then uses the weight a second time, in a call that no mode sees.
    """
    is_wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None


def _with_arguments(
    func: Any,
    names: Sequence[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    new: dict[str, Any],
) -> Any:
    args = tuple(new.get(name, value) for name, value in zip(names, args, strict=False))
    return func(*args, **{name: new.get(name, value) for name, value in kwargs.items()})
