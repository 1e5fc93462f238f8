"""Copy a module so that running the copy neither reads nor changes the original.

`copy.deepcopy` shares functions, so a lambda or a hook in the copy would still call the original's
layers. It also refuses tensors that were computed from weights.
"""

# pyright: reportMissingImports=false

import copy
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

SOURCES = "_ntrf_sources"
"""Attribute of a copied tensor: the names of the parameters that the original was computed from."""
_EMPTY_CELL = types.CellType()


def copy_module[M: torch.nn.Module](module: M, dtype: torch.dtype | None = None) -> M:
    """Return a deep copy in `dtype`, whose closures and hooks refer to the copied layers."""
    memo: dict[int, Any] = {}
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    with torch.inference_mode(False), _DetachingMode(names):
        duplicate = copy.deepcopy(module, memo)
        _Rebinder(memo).rebind_copies()
        duplicate.zero_grad()
        if dtype is not None:
            duplicate.to(dtype)
            for original, converted in zip(module.buffers(), duplicate.buffers(), strict=True):
                setattr(converted, SOURCES, getattr(original, SOURCES, []))
    return duplicate


def find_leaves(tensor: torch.Tensor, visited: set[Any]) -> Iterator[torch.Tensor]:
    """Yield the leaves of the tensor's autograd graph. Nodes in `visited` are skipped."""
    stack = [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack.extend(parent for parent, _ in node.next_functions)
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf


class _DetachingMode(TorchFunctionMode):
    """Copies a non-leaf tensor as a constant, and records its `SOURCES`."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__ or args[0].is_leaf:
            return func(*args, **(kwargs or {}))
        constant, leaf_ids = args[0].detach().clone(), map(id, find_leaves(args[0], set()))
        setattr(constant, SOURCES, [self.names[i] for i in leaf_ids if i in self.names])
        return constant


class _Rebinder:
    """Rebuilds the functions that refer to a copied object. `memo` is that of `copy.deepcopy`."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo, self._unrelated_ids = memo, set[int]()

    def rebind_copies(self) -> None:
        """Replace the functions that the copied objects hold."""
        done = {id(self.memo)}  # under which deepcopy keeps the originals alive
        while pending := [key for key in self.memo if key not in done]:
            copies = {id(self.memo[key]): self.memo[key] for key in pending}
            done.update(pending, copies)
            # A copy stands for itself, as the `self` of a copied method does.
            self.memo.update({key: c for key, c in copies.items() if not _is_function(c)})
            for duplicate in copies.values():
                self._rebind_members(duplicate)

    def _rebind_members(self, holder: Any) -> None:
        if _is_function(holder):
            return
        members: Any = (
            holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
        )
        for key, value in list(
            members.items() if isinstance(members, dict) else enumerate(members)
        ):
            if any(map(_is_function, value if type(value) is tuple else [value])):
                members[key] = self._copy_value(value)
        if isinstance(holder, torch.nn.Module) and "forward" not in members:
            forward = inspect.getattr_static(holder, "forward")
            if isinstance(forward, types.FunctionType) and self._reaches_module(forward):
                members["forward"] = types.MethodType(self._copy_value(forward), holder)

    def _reaches_module(self, value: Any) -> bool:
        stack, visited = [value], set[int]()
        while stack:
            item = stack.pop()
            if id(item) in visited or id(item) in self._unrelated_ids:
                continue
            if id(item) in self.memo or isinstance(item, torch.nn.Module | torch.nn.Parameter):
                return True
            visited.add(id(item))
            stack.extend(_get_references(item))
        self._unrelated_ids |= visited
        return False

    def _copy_value(self, value: Any) -> Any:
        """Return `value` with every reference to an original replaced by one to its copy."""
        if id(value) in self.memo:
            return self.memo[id(value)]
        if not self._reaches_module(value):
            return value
        if isinstance(value, types.FunctionType):
            return self._copy_function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(*map(self._copy_value, (value.__func__, value.__self__)))
        if isinstance(value, functools.partial):
            keywords = {name: self._copy_value(item) for name, item in value.keywords.items()}
            return functools.partial(*map(self._copy_value, (value.func, *value.args)), **keywords)
        if type(value) is tuple:
            return tuple(map(self._copy_value, value))
        return copy.deepcopy(value, self.memo)

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        namespace = dict(function.__globals__)
        duplicate = types.FunctionType(function.__code__, namespace, closure=cells)
        self.memo[id(function)] = duplicate  # before its references, since it may be recursive
        self.memo[id(self.memo)].append(function)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != _EMPTY_CELL:
                cell.cell_contents = self._copy_value(original.cell_contents)
        for name in _get_global_names(function.__code__) & namespace.keys():
            namespace[name] = self._copy_value(namespace[name])
        duplicate.__defaults__ = self._copy_value(function.__defaults__)
        duplicate.__kwdefaults__ = self._copy_value(function.__kwdefaults__)
        vars(duplicate).update(vars(function))
        return duplicate


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial)


def _get_references(value: Any) -> list[Any]:
    """Return the objects that a function or a built-in container refers to."""
    if isinstance(value, types.FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != _EMPTY_CELL]
        return [
            *(cell.cell_contents for cell in cells),
            *map(value.__globals__.get, _get_global_names(value.__code__)),
            value.__defaults__,
            value.__kwdefaults__,
        ]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is dict:
        return list(value.values())
    return list(value) if type(value) in (list, tuple) else []


@functools.lru_cache(maxsize=4096)
def _get_global_names(code: types.CodeType) -> frozenset[str]:
    """Return the global variables that `code` and the functions defined in it read."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(names.union(*map(_get_global_names, nested)))
