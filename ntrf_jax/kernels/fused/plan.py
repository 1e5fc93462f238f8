"""From a stax network and the shape of its rows to the steps of its kernel."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

from jax import lax

from ntrf_jax.compat.stax_layers import Layer

KINKED, SMOOTH = ("Relu", "LeakyRelu", "Abs", "ABRelu"), ("Erf", "Sigmoid_like", "Gelu")
_LONGEST_PERIOD = 12


class Span(NamedTuple):
    """A window along one axis."""

    size: int
    stride: int
    padding: tuple[int, int]
    wraps: bool


@dataclasses.dataclass(frozen=True)
class Window:
    """A convolution's sum over its window."""

    spans: tuple[Span, ...]


@dataclasses.dataclass(frozen=True)
class Affine:
    """Weights: K′ = gain · K + bias, and Θ′ = gain · Θ + own_gain · K + own_bias."""

    gain: float
    bias: float
    own_gain: float
    own_bias: float


@dataclasses.dataclass(frozen=True)
class Activation:
    """An elementwise layer."""

    layer: Layer


@dataclasses.dataclass(frozen=True)
class Pool:
    """The mean over a window, in which padding counts unless `inside_only`."""

    window: tuple[Span, ...]
    inside_only: bool

    def covers(self, grid: tuple[int, ...]) -> bool:
        """Whether the window is the whole grid."""
        return [(span.size, span.padding) for span in self.window] == [(n, (0, 0)) for n in grid]


@dataclasses.dataclass(frozen=True)
class Flatten:
    """The mean over the pairs of equal positions."""


@dataclasses.dataclass(frozen=True)
class Normalize:
    """Division by the root of the variance plus `eps`."""

    eps: float


@dataclasses.dataclass(frozen=True)
class Sum:
    """Of independent branches."""

    branches: tuple["Steps", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    """A loop, which compiles once."""

    steps: "Steps"
    count: int


Step = Window | Affine | Activation | Pool | Flatten | Normalize | Sum | Repeat
Steps = tuple[Step, ...]


class Plan(NamedTuple):
    """The steps for rows reshaped to (*grid, channels).

    Attributes:
        head: the first steps, as far as they keep each displacement between positions apart.
        tail: the others.
        gaps: the most padding that the head needs along each axis.
        depth: about how many passes over the positions they make.
        pools: whether all pairs of positions are needed, and not only the equal ones.
        needs_own_pairs: whether a pooled variance is used, which takes a row's pair with itself.
        is_delicate: whether float32 anywhere could show in the result.
    """

    head: Steps
    tail: Steps
    grid: tuple[int, ...]
    channels: int
    gaps: tuple[int, ...]
    depth: int
    pools: bool
    needs_own_pairs: bool
    is_delicate: bool

    @property
    def entries(self) -> int:
        """The number of pairs of positions that two rows have."""
        return math.prod(self.grid) ** (1 + self.pools)

    @property
    def pools_at_once(self) -> bool:
        """Whether the head is followed by the mean over all the pairs of positions."""
        return self.pools and isinstance(self.tail[0], Pool) and self.tail[0].covers(self.grid)

    @property
    def keeps_pairs(self) -> bool:
        """Whether all the pairs of positions are ever held at once."""
        return self.needs_own_pairs or (self.pools and not self.pools_at_once)


class NotCovered(Exception):
    """Its arguments are a layer's name, and why that layer needs the network's own `kernel_fn`."""


class _Signal(NamedTuple):
    """What reaches a layer, and the steps that led there."""

    grid: tuple[int, ...]
    channels: int
    is_gaussian: bool = False
    steps: Steps = ()

    def after(self, step: Step, **changes: Any) -> "_Signal":
        return self._replace(steps=(*self.steps, step), **changes)


@functools.lru_cache(maxsize=64)
def plan_for(network: Layer, shape: tuple[int, ...]) -> Plan:
    """Raises NotCovered, also for a faulty network, whose error is neural-tangents' to give."""
    layers, signal = _in_series(network), _Signal(shape[:-1], shape[-1])
    if layers and layers[0].name == "Flatten":
        _options(layers.pop(0), signal)
        signal = _Signal((), math.prod(shape))
    planner = _Planner()
    end = planner.series(layers, signal)
    if end.grid:
        raise NotCovered(layers[-1].name if layers else network.name, "leaves spatial axes")
    steps, rank = end.steps, len(signal.grid)

    def is_local(step: Step) -> bool:
        return _keeps_shape(step) and not any(s.wraps for spans in _spans((step,)) for s in spans)

    head = tuple(itertools.takewhile(is_local, steps)) if rank else ()
    gaps = tuple(max((max(w[i].padding) for w in _spans(head)), default=0) for i in range(rank))
    return Plan(
        _looped(head),
        _looped(steps[len(head) :]),
        signal.grid,
        signal.channels,
        gaps=gaps,
        depth=max(1, len(_leaves(steps))),
        pools=planner.pools,
        needs_own_pairs=planner.needs_own_pairs,
        is_delicate=planner.is_delicate,
    )


def _in_series(layer: Layer) -> list[Layer]:
    if layer.name == "serial":
        return [inner for part in layer.parts for inner in _in_series(part)]
    if layer.name == "repeat" and layer.options:
        return _in_series(layer.parts[0]) * dict(layer.options)["n"]
    return [] if layer.name == "Identity" else [layer]


def _options(layer: Layer, signal: _Signal) -> dict[str, Any]:
    if layer.options is None:
        why = "has arguments that are not plain numbers"
        raise NotCovered(layer.name, why if layer.name.isidentifier() else "can only be called")
    options, last = dict(layer.options), (-1, len(signal.grid) + 1)
    usual = {"batch_axis": (0,), "batch_axis_out": (0,), "channel_axis": last}
    usual |= {"axis": (*last, *((axis,) for axis in last))}
    usual |= {"dimension_numbers": (None, ("NHWC", "HWIO", "NHWC"), ("NHC", "HIO", "NHC"))}
    for name, values in usual.items():
        if options.get(name, values[0]) not in values:
            raise NotCovered(layer.name, f"has {name}={options[name]}")
    return options


class _Planner:
    """Follows the signal through the layers.

    A kink magnifies the rounding of a pooled covariance, where the two patches are nearly equal.
    That is harmless while such pairs of positions are a small share of those that are averaged.
    """

    FEWEST_POSITIONS = 49

    def __init__(self) -> None:
        self.pools = self.is_delicate = self.needs_own_pairs = False

    def series(self, layers: list[Layer], signal: _Signal) -> _Signal:
        rest = iter(layers)
        for layer in rest:
            options = _options(layer, signal)
            if layer.name == "FanOut":
                signal = self._summed(options["num"], next(rest, layer), next(rest, layer), signal)
            else:
                signal = self._layer(layer, options, signal)
        return signal

    def _summed(self, count: int, parallel: Layer, join: Layer, signal: _Signal) -> _Signal:
        if (parallel.name, len(parallel.parts)) != ("parallel", count):
            raise NotCovered("FanOut", "is not followed by parallel and FanInSum")
        if join.name != "FanInSum":
            raise NotCovered(join.name, "joins branches, and is not FanInSum")
        ends = [self.series(_in_series(p), signal._replace(steps=())) for p in parallel.parts]
        if {end[:3] for end in ends} != {(*ends[0][:2], True)}:
            raise NotCovered(join.name, "needs Gaussian branches of one shape")
        branches = tuple(_looped(end.steps) for end in ends)
        return ends[0]._replace(steps=signal.steps).after(Sum(branches))

    def _layer(self, layer: Layer, options: dict[str, Any], signal: _Signal) -> _Signal:
        name, grid = layer.name, signal.grid
        if name in ("Dense", "Conv"):
            return _affine(name, options, signal)
        if name == "AvgPool":
            window, self.pools = _window(name, options["window_shape"], options, grid), True
            step = Pool(window, options["normalize_edges"] and options["padding"] == "SAME")
            return signal.after(step, grid=_reduced(name, window, grid))
        if name == "GlobalAvgPool":
            window = tuple(Span(size, 1, (0, 0), wraps=False) for size in grid)
            self.pools |= bool(grid)
            pooled = signal.after(Pool(window, inside_only=False)).after(Flatten(), grid=())
            return pooled if grid else signal
        if name == "Flatten":
            self.is_delicate |= self.needs_own_pairs and math.prod(grid) > 1
            channels = math.prod(grid) * signal.channels
            return signal.after(Flatten(), grid=(), channels=channels, is_gaussian=False)
        if name not in (*KINKED, *SMOOTH, "LayerNorm"):
            raise NotCovered(name, "is not among the fused layers")
        if not signal.is_gaussian:
            raise NotCovered(name, "needs a Gaussian input")
        self.needs_own_pairs |= self.pools
        if name == "LayerNorm":
            return signal.after(Normalize(options["eps"]))
        self.is_delicate |= name in SMOOTH or (
            self.pools and math.prod(grid) < self.FEWEST_POSITIONS
        )
        return signal.after(Activation(layer), is_gaussian=False)


def _affine(name: str, options: dict[str, Any], signal: _Signal) -> _Signal:
    window, grid = (), signal.grid
    if name == "Conv":
        window = _window(name, options["filter_shape"], options, grid)
        signal = signal.after(Window(window), grid=_reduced(name, window, grid))
    channels, deviation = options.get("out_dim") or options["out_chan"], options["b_std"]
    gain = options["W_std"] ** 2 / math.prod(span.size for span in window)
    own = gain, bias = gain, (deviation or 0.0) ** 2
    if options["parameterization"].lower() == "standard":
        own = signal.channels / options["s"][0], float(deviation is not None)
        channels *= options["s"][1]
    return signal.after(Affine(gain, bias, *own), channels=channels, is_gaussian=True)


def _window(
    name: str, sizes: tuple[int, ...], options: dict[str, Any], grid: tuple[int, ...]
) -> tuple[Span, ...]:
    if len(sizes) != len(grid):
        raise ValueError(
            f"{name} with a window of {sizes} needs {len(sizes)} spatial axes and then channels, "
            f"but gets the spatial axes {grid}. For one channel, pass x[..., None]."
        )
    strides, wraps = options["strides"] or (1,) * len(sizes), options["padding"] == "CIRCULAR"
    pads = lax.padtype_to_pads(grid, sizes, strides, "SAME" if wraps else options["padding"])
    spans = zip(sizes, strides, pads, strict=True)
    return tuple(Span(size, stride, (int(a), int(b)), wraps) for size, stride, (a, b) in spans)


def _reduced(name: str, window: tuple[Span, ...], grid: tuple[int, ...]) -> tuple[int, ...]:
    pairs = zip(window, grid, strict=True)
    result = tuple((n + sum(span.padding) - span.size) // span.stride + 1 for span, n in pairs)
    if min(result, default=1) < 1:
        raise ValueError(f"The window of {name} is larger than its input, {grid}.")
    return result


def _leaves(steps: Steps) -> list[Step]:
    """Return the simple steps, each as often as it is taken."""

    def within(step: Step) -> list[Step]:
        if isinstance(step, Sum):
            return [leaf for branch in step.branches for leaf in _leaves(branch)]
        return _leaves(step.steps) * step.count if isinstance(step, Repeat) else [step]

    return [leaf for step in steps for leaf in within(step)]


def _spans(steps: Steps) -> list[tuple[Span, ...]]:
    return [step.spans for step in _leaves(steps) if isinstance(step, Window)]


def _keeps_shape(step: Step) -> bool:
    if isinstance(step, Sum | Repeat):
        return all(map(_keeps_shape, _leaves((step,))))
    if isinstance(step, Window):
        return all(span.stride == 1 and sum(span.padding) == span.size - 1 for span in step.spans)
    return not isinstance(step, Pool | Flatten)


def _looped(steps: Steps) -> Steps:
    """Turn runs of equal steps into loops."""
    result, start = [], 0
    while start < len(steps):
        best, covered = steps[start], 1
        for period in range(1, _LONGEST_PERIOD + 1):
            body, count = steps[start : start + period], 1
            while steps[start + count * period : start + (count + 1) * period] == body:
                count += 1
            # A loop that ends with its window sums keeps XLA from repeating them in what follows.
            is_fit = isinstance(body[-1], Window) or not any(isinstance(s, Window) for s in body)
            if count > 1 and count * period > covered and is_fit and all(map(_keeps_shape, body)):
                best, covered = Repeat(body, count), count * period
        result.append(best)
        start += covered
    return tuple(result)
