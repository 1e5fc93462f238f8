"""Find where a JAX program uses each weight."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ntrf_jax.compat.programs import Program, Step
from ntrf_jax.models.outer import Window
from ntrf_jax.models.uses import Convolution, Indexing, Product, Use, View, window_over_frames

Scales = tuple[tuple[int, int], ...]
"""Numbers that multiply a value, as (slot, 1 or -1 for the power)."""


class Site(NamedTuple):
    """Where a use's factors are: the slots of its input and output, and the weight's scales.

    With the use's bias, the output is `biased_output`, and both have further scales.
    """

    use: Use
    inputs: int
    output: int
    scales: Scales
    clipped: bool = False
    biased_output: int = -1
    product_scales: Scales = ()
    bias_scales: Scales = ()


def find_uses(program: Program, weights: Collection[int]) -> tuple[list[Site], set[int]]:
    """Return the uses that have factors, and the weights that have others. Weights are slots."""
    views: dict[int, tuple[View, Scales]] = {
        slot: (View.whole(slot, program.types[slot].shape), ()) for slot in weights
    }
    sites, others = [], collections.Counter[int]()
    for step in program.steps:
        places = [i for i, slot in enumerate(step.inputs) if slot in views]
        if not places or step.name == "stop_gradient":
            continue
        place = max(places, key=lambda i: program.types[step.inputs[i]].size)
        view, scales = views[step.inputs[place]]
        if moved := _same_entries(program, step, place, view):
            scales += _scaling(program, step, place) or ()
            views.update((slot, (v, scales)) for slot, v in zip(step.outputs, moved, strict=True))
            places.remove(place)
        elif len(places) == 1 and (site := _site(program, step, place, view, scales)):
            sites.append(site)
            continue
        others.update(views[step.inputs[i]][0].weight for i in places)
    others.update(views[slot][0].weight for slot in program.outputs if slot in views)
    once = {weight for weight, count in others.items() if count == 1}
    once -= {site.use.view.weight for site in sites}
    readers = collections.defaultdict(list)
    for step in program.steps:
        for slot in step.inputs:
            readers[slot].append(step)
    biases = {slot: pair for slot, pair in views.items() if pair[0].weight in once}
    return [_with_bias(program, site, readers, biases) for site in sites], set(others)


def _is_real(program: Program, step: Step) -> bool:
    return all(jnp.issubdtype(program.types[slot].dtype, jnp.floating) for slot in step.outputs)


def _scaling(program: Program, step: Step, place: int) -> Scales | None:
    """Return the scale if the step multiplies or divides its operand at `place` by one number."""
    if step.name == "mul" or (step.name == "div" and place == 0):
        other, types = step.inputs[1 - place], program.types
        if (
            types[other].size == 1
            and types[step.inputs[place]].shape == types[step.outputs[0]].shape
        ):
            return ((other, 1 if step.name == "mul" else -1),)
    return None


def _keeps_order(program: Program, step: Step, place: int) -> bool:
    """Whether the step leaves each entry at its place in memory, at most scaled."""
    before, after = (program.types[slot] for slot in (step.inputs[place], step.outputs[0]))
    if step.name == "broadcast_in_dim":
        axes = step.params["broadcast_dimensions"]
        return before.size == after.size and list(axes) == sorted(axes)
    if step.name == "transpose":
        moved = [axis for axis in step.params["permutation"] if before.shape[axis] > 1]
        return moved == sorted(moved)
    if step.name == "reshape":
        return step.params["dimensions"] is None
    copies = "squeeze", "convert_element_type", "copy", "copy_p", "name", "sharding_constraint"
    return step.name in copies or _scaling(program, step, place) is not None


def _same_entries(program: Program, step: Step, place: int, view: View) -> list[View] | None:
    """Return the views that a step gives if it only moves, picks or scales entries."""
    params, shape = step.params, program.types[step.outputs[0]].shape
    if not _is_real(program, step) or not all(program.types[slot].size for slot in step.outputs):
        return None
    if step.name == "transpose":
        strides = tuple(view.strides[axis] for axis in params["permutation"])
        return [view._replace(shape=shape, strides=strides)]
    if step.name == "slice":
        offset = view.offset + sum(
            map(math.prod, zip(params["start_indices"], view.strides, strict=True))
        )
        steps = zip(view.strides, params["strides"] or [1] * len(shape), strict=True)
        return [View(view.weight, offset, shape, tuple(map(math.prod, steps)))]
    if step.name == "split":
        starts = itertools.accumulate(params["sizes"], initial=0)
        stride = view.strides[params["axis"]]
        return [
            view._replace(offset=view.offset + int(start) * stride, shape=program.types[slot].shape)
            for start, slot in zip(starts, step.outputs, strict=False)
        ]
    reshaped = view.reshaped(shape) if _keeps_order(program, step, place) else None
    return reshaped and [reshaped]


def _site(program: Program, step: Step, place: int, view: View, scales: Scales) -> Site | None:
    finder = _FINDERS.get(step.name)
    if finder is None or not _is_real(program, step):
        return None
    partner, output = step.inputs[1 - place], step.outputs[0]
    shapes = program.types[partner].shape, program.types[output].shape
    use = finder(step.params, place, view, *shapes) if all(map(all, shapes)) else None
    clipped = step.params.get("mode") == lax.GatherScatterMode.CLIP
    return use and Site(use, partner, output, scales, clipped)


def _product(params: Any, place: int, view: View, inputs: tuple, output: tuple) -> Product:
    summed, groups = ((tuple(p[place]), tuple(p[1 - place])) for p in params["dimension_numbers"])
    kept = tuple(axis for axis in range(len(view.shape)) if axis not in summed[0] + groups[0])
    first = len(output) - len(kept) if place else len(groups[0])
    positions = math.prod(n for axis, n in enumerate(inputs) if axis not in summed[1] + groups[1])
    in_output = tuple(range(len(groups[0]))), tuple(range(first, first + len(kept)))
    return Product(view, (*groups, in_output[0]), summed, (kept, in_output[1]), positions)


def _convolution(
    params: Any, place: int, view: View, inputs: tuple, output: tuple
) -> Convolution | None:
    if place != 1 or params["batch_group_count"] != 1:
        return None
    axes = params["dimension_numbers"]
    sizes = zip((inputs, view.shape, output), axes, strict=True)
    pixels, widths, positions = (tuple(shape[a] for a in spec[2:]) for shape, spec in sizes)
    before = tuple(low for low, _ in params["padding"])
    steps = params["window_strides"], before, params["lhs_dilation"], params["rhs_dilation"]
    window = window_over_frames(inputs[axes.lhs_spec[0]], Window(pixels, widths, positions, *steps))
    groups = params["feature_group_count"]
    return Convolution(view, window, groups, axes.lhs_spec, axes.out_spec, axes.rhs_spec)


def _indexing(params: Any, place: int, view: View, inputs: tuple, output: tuple) -> Indexing | None:
    axes = params["dimension_numbers"]
    # A clipped index into an axis that is taken whole can only be 0. vmap writes such indices.
    is_clipped, sizes = params["mode"] == lax.GatherScatterMode.CLIP, params["slice_sizes"]
    if place != 0 or axes.operand_batching_dims or not axes.start_index_map:
        return None
    axis, *rest = axes.start_index_map
    if sizes != (*view.shape[:axis], 1, *view.shape[axis + 1 :]) or (rest and not is_clipped):
        return None
    sliced = [a for a in range(len(view.shape)) if a not in axes.collapsed_slice_dims]
    pairs = [(a, b) for a, b in zip(sliced, axes.offset_dims, strict=True) if a != axis]
    return Indexing(view, axis, (tuple(a for a, _ in pairs), tuple(b for _, b in pairs)))


_FINDERS = {"dot_general": _product, "conv_general_dilated": _convolution, "gather": _indexing}


def _with_bias(
    program: Program, site: Site, readers: dict[int, list[Step]], biases: dict[int, Any]
) -> Site:
    """Follow a product to the sum with its bias, if nothing else reads it on the way."""
    slot, scales = site.output, ()
    while isinstance(site.use, Product) and len(readers[slot]) == 1 and slot not in program.outputs:
        (step,) = readers[slot]
        place = step.inputs.index(slot)
        if step.name == "add" and (other := step.inputs[1 - place]) in biases:
            if program.types[slot].shape != program.types[other].shape:
                break
            use = dataclasses.replace(site.use, bias=biases[other][0].weight)
            return site._replace(
                use=use,
                biased_output=step.outputs[0],
                product_scales=scales,
                bias_scales=biases[other][1],
            )
        if not (_is_real(program, step) and _keeps_order(program, step, place)):
            break
        slot, scales = step.outputs[0], scales + (_scaling(program, step, place) or ())
    return site
