"""What a stax network is made of, which its `kernel_fn` hides in closures.

Each layer that `stax` makes notes its name and arguments on its `kernel_fn`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

_COMBINATORS = ("serial", "parallel", "repeat")
_JITTED = type(jax.jit(abs))


class Layer(NamedTuple):
    """A call of `stax.<name>`. `options` is None unless they are all plain numbers and text."""

    name: str
    options: tuple[tuple[str, Any], ...] | None
    parts: tuple["Layer", ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether this describes the whole network."""
        return self.options is not None and all(part.is_plain for part in self.parts)

    @staticmethod
    def from_json(value: Any) -> "Layer":
        """Undo `json`'s turning of tuples into lists."""
        name, options, parts = value
        return Layer(name, _plain(options), tuple(map(Layer.from_json, parts)))

    def built(self, stax: Any) -> tuple[Any, Any, Any]:
        """Make the layer again."""
        make: Any = getattr(stax, self.name, None)
        if not _makes_layers(self.name, make):
            raise ValueError(f"stax has no layer {self.name!r}.")
        return make(*(part.built(stax) for part in self.parts), **dict(self.options or ()))


def layer_of(kernel_fn: Any) -> Layer:
    """Return the network behind a `kernel_fn`. Any other function has no options."""
    kernel_fn = inspect.unwrap(kernel_fn, stop=lambda function: not isinstance(function, _JITTED))
    # `functools.wraps` copies the note to a wrapper, which may compute something else.
    owner, layer = getattr(kernel_fn, "ntrf_layer", (None, None))
    if layer is not None and owner is kernel_fn:
        return layer
    return Layer("a function that stax did not make", None)


def record_layers(stax: Any) -> None:
    """Have the module's layers note how they were made."""
    for name, make in list(vars(stax).items()):
        if _makes_layers(name, make):
            setattr(stax, name, _recording(name, make))


def _makes_layers(name: str, value: Any) -> bool:
    return inspect.isfunction(value) and (name[0].isupper() or name in _COMBINATORS)


def _recording(name: str, make: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(make)

    @functools.wraps(make)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        functions, bound = make(*args, **kwargs), signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        parts = [given.pop("layer")] if name == "repeat" else given.pop("layers", ())
        try:
            options = _plain(list(given.items()))
        except TypeError:
            options = None
        layer = Layer(name, options, tuple(layer_of(part[2]) for part in parts))
        functions[2].ntrf_layer = functions[2], layer
        return functions

    return recorded


def _plain(value: Any) -> Any:
    """Return numbers and text in tuples. Anything else, or a traced number, is a TypeError."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim:
        value = np.asarray(value).item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError
