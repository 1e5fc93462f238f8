"""The PyTorch functions whose weight has factors, read into the common `Use`."""

# pyright: reportMissingImports=false

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ntrf_jax.models.outer import Window
from ntrf_jax.models.uses import Convolution, Indexing, Product, Use, View, window_over_frames

_CONVOLUTION = "input weight bias stride padding dilation groups"
_TRANSPOSED = "input weight bias stride padding output_padding groups dilation"
_EMBEDDING = "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse"


class Reader(NamedTuple):
    """A function's arguments in order, which of them are the input and the weight, and its use."""

    names: str
    use: Callable[[dict[str, Any], View, torch.Size], Use | None]
    input: str = "input"
    weight: str = "weight"

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names.split(), args, strict=False)) | kwargs


def _dense(inputs: torch.Size, view: View, output: torch.Size, summed: int) -> Product | None:
    if len(view.shape) != 2:
        return None
    summed_axes, kept = ((summed,), (len(inputs) - 1,)), ((1 - summed,), (len(output) - 1,))
    return Product(view, ((), (), ()), summed_axes, kept, math.prod(inputs[:-1]))


def _linear(given: dict[str, Any], view: View, output: torch.Size) -> Use | None:
    return _dense(given["input"].shape, view, output, summed=1)


def _matmul(given: dict[str, Any], view: View, output: torch.Size) -> Use | None:
    return _dense(given["input"].shape, view, output, summed=0)


def _addmm(given: dict[str, Any], view: View, output: torch.Size) -> Use | None:
    return _dense(given["mat1"].shape, view, output, summed=0) if "alpha" not in given else None


def _convolution(
    given: dict[str, Any], view: View, output: torch.Size, transposed: bool
) -> Use | None:
    inputs, widths = given["input"].shape, view.shape[2:]
    if len(inputs) != len(view.shape):
        return None

    def per_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * (len(widths) // len(values))

    strides, steps, ones = map(per_axis, (given.get("stride", 1), given.get("dilation", 1), 1))
    reaches, padding = (
        [d * (w - 1) for d, w in zip(steps, widths, strict=True)],
        given.get("padding", 0),
    )
    before = per_axis(
        [r // 2 for r in reaches] if padding == "same" else 0 if padding == "valid" else padding
    )
    gaps = ones
    if transposed:  # which also turns the filter round, and that changes no product of gradients
        before, gaps, strides = tuple(map(int.__sub__, reaches, before)), strides, ones
    window = Window(tuple(inputs[2:]), widths, tuple(output[2:]), strides, before, gaps, steps)
    axes = tuple(range(len(inputs)))
    window = window_over_frames(inputs[0], window)
    return Convolution(view, window, given.get("groups", 1), axes, axes, transposed)


def _embedding(given: dict[str, Any], view: View, output: torch.Size) -> Use | None:
    plain = given.get("max_norm") is None and not given.get("scale_grad_by_freq")
    return Indexing(view, 0, ((1,), (len(output) - 1,))) if plain else None


def recorded_input(reader: Reader, given: dict[str, Any]) -> torch.Tensor:
    """Return a copy of the call's input. A padding token, which has no gradient, becomes -1."""
    inputs = given[reader.input].detach().clone()
    if given.get("padding_idx") is None:
        return inputs
    return inputs.masked_fill(inputs == given["padding_idx"] % len(given["weight"]), -1)


READERS: dict[Any, Reader] = {
    functional.linear: Reader("input weight bias", _linear),
    functional.embedding: Reader(_EMBEDDING, _embedding),
    torch.addmm: Reader("input mat1 mat2", _addmm, "mat1", "mat2"),
    **dict.fromkeys(
        (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__),
        Reader("input other", _matmul, weight="other"),
    ),
    **dict.fromkeys((torch.mm, torch.Tensor.mm), Reader("input mat2", _matmul, weight="mat2")),
    **dict.fromkeys(
        (torch.conv1d, torch.conv2d, torch.conv3d),
        Reader(_CONVOLUTION, lambda *call: _convolution(*call, transposed=False)),
    ),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        Reader(_TRANSPOSED, lambda *call: _convolution(*call, transposed=True)),
    ),
}
