"""Choose weights by name, and put them in groups. Names are paths, joined by / or by dots."""

import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ntrf_jax.checks import name_some

Selector = str | Sequence[str] | Callable[[str], bool]
Grouping = Mapping[str, Selector] | Callable[[str], str]

COMPLEX = "{name} is complex. Store its real and imaginary parts as two weights."
_ROLE = re.compile(r"weights?|kernel|bias(es)?|^[wb](?![a-z]{2})|(?<=_)[wb]$", re.IGNORECASE)


class Weight(NamedTuple):
    """A weight's place among the model's arrays, its name and its shape."""

    place: int
    name: str
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _parts(name: str) -> list[str]:
    return re.split(r"[/.]", name)


def _matching(pattern: str, names: Sequence[str]) -> set[str]:
    """Return the names that start with these parts; else that contain them; else the text."""
    wanted = "/".join(_parts(pattern.removeprefix("params/")))
    paths = {name: f"/{'/'.join(_parts(name))}/" for name in names}
    for glob in (f"/{wanted}/*", f"*/{wanted}/*", f"*{wanted}*"):
        if found := {name for name, path in paths.items() if fnmatch.fnmatchcase(path, glob)}:
            return found
    return set()


def _selected(selector: Selector, names: Sequence[str], option: str) -> set[str]:
    if callable(selector):
        found = {"the predicate": set(filter(selector, names))}
    elif isinstance(selector, str | list | tuple | set) and all(
        isinstance(s, str) for s in selector
    ):
        patterns = [selector] if isinstance(selector, str) else selector
        found = {repr(pattern): _matching(pattern, names) for pattern in patterns}
    else:
        raise ValueError(f"{option} takes a name, a list of names, or a function of a name.")
    if unmatched := [
        what for what, some in (found or {"the empty list": set()}).items() if not some
    ]:
        raise ValueError(
            f"{option}: no weight matches {unmatched[0]}. Those that are not frozen are "
            f"{name_some(names, 30)}."
        )
    return set().union(*found.values())


def _layers(weights: Sequence[Weight]) -> dict[str, str]:
    """Return each weight's layer: its parent, unless that is a mere list of several layers."""
    families: dict[str, list[Weight]] = {}
    for weight in weights:
        families.setdefault(weight.name[: -len(_parts(weight.name)[-1]) - 1], []).append(weight)
    layers = {}
    for parent, family in families.items():
        own = [_parts(weight.name)[-1] for weight in family]
        is_list = all(map(str.isdigit, own))
        stems = [_ROLE.sub("", name) for name in own]
        numbered = all(stem.strip("_").isdigit() for stem in stems)
        several = sum(math.prod(w.shape[:-1]) > 1 for w in family) > 1  # a bias may be (1, out)
        if parent and not (several and numbered):
            layers.update((weight.name, parent) for weight in family)
            continue
        matrices = {s: w.name for s, w in zip(stems, family, strict=True) if w.ndim > 1}
        last = None
        for stem, weight in zip(stems, family, strict=True):
            last = weight.name if weight.ndim > 1 else last
            partner = last if is_list else matrices.get(stem)
            layers[weight.name] = partner if partner and weight.ndim < 2 else weight.name
    return layers


def group_weights(
    weights: Sequence[Weight], trainable: Selector | None, groups: Grouping | None
) -> tuple[tuple[str, ...], tuple[tuple[int, int], ...]]:
    """Return the groups' names, and (place, group) of each trainable weight."""
    names, group_of = [weight.name for weight in weights], _layers(weights)
    if not names:
        raise ValueError("The model has no floating-point weights that are not frozen.")
    if trainable is not None:
        chosen = _selected(trainable, names, "trainable")
        names = [name for name in names if name in chosen]
    order = {}
    if isinstance(groups, Mapping):
        taken: dict[str, str] = {}
        for group, selector in groups.items():
            for name in sorted(_selected(selector, names, f"groups[{group!r}]")):
                if taken.setdefault(name, group) != group:
                    raise ValueError(f"{name} is in two groups, {taken[name]!r} and {group!r}.")
        group_of, order = group_of | taken, dict.fromkeys(groups)
    elif callable(groups):
        group_of = {name: str(groups(name)) for name in names}
    elif groups is not None:
        raise ValueError(
            "groups takes a dict from group names to weights, or a function of a name."
        )
    numbers = {
        group: i for i, group in enumerate(order | dict.fromkeys(group_of[name] for name in names))
    }
    kept = set(names)
    return tuple(numbers), tuple(
        (w.place, numbers[group_of[w.name]]) for w in weights if w.name in kept
    )
