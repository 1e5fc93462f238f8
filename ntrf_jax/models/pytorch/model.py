"""A PyTorch module as a `Model`."""

# pyright: reportMissingImports=false

import collections
import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from jax.typing import DTypeLike

from ntrf_jax.checks import name_some
from ntrf_jax.compat.programs import value_key
from ntrf_jax.models.base import Arrays, Model
from ntrf_jax.models.independence import MAX_VALIDATED_INPUTS, probe_rows
from ntrf_jax.models.names import COMPLEX, Grouping, Selector, Weight, group_weights
from ntrf_jax.models.pytorch.derivative import TorchDerivative
from ntrf_jax.models.pytorch.gradient_check import compare_with_autograd
from ntrf_jax.models.pytorch.runner import Call, Caller, Runner
from ntrf_jax.models.pytorch.snapshot import copy_module
from ntrf_jax.models.pytorch.tensors import check_not_traced
from ntrf_jax.models.pytorch.validation import Validator
from ntrf_jax.models.recipes import PlanOptions
from ntrf_jax.models.rows import as_array, row_signature
from ntrf_jax.models.verification import describe_mismatch
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows


class TorchModel(Model):
    """Holds its own copy of the module. A tree of weights is a dict, by the parameters' names."""

    is_traceable = False

    def __init__(
        self, module: Any, trainable: Selector | None, groups: Grouping | None, call: Call | None
    ) -> None:
        named = list(module.named_parameters())
        if complex_ones := [name for name, p in named if p.is_complex()]:
            raise ValueError(COMPLEX.format(name=complex_ones[0]))
        weights = [
            Weight(i, name, tuple(p.shape)) for i, (name, p) in enumerate(named) if p.requires_grad
        ]
        if named and not weights:
            raise ValueError(
                f"All {len(named):,} parameters of the module have requires_grad=False. Call "
                "requires_grad_(True) on those to differentiate. PEFT freezes an adapter that is "
                "loaded without is_trainable=True."
            )
        self._groups, self._group_of = group_weights(weights, trainable, groups)
        self._options, self._caller = (trainable, groups, call), copy_module(Caller(module, call))
        self._original_names = {id(parameter): name for name, parameter in named}
        chosen = dict(self._group_of)
        for place, weight in enumerate(self._caller.parameters()):
            weight.requires_grad_(place in chosen)
        self._reset_caches()

    def __getstate__(self) -> dict[str, Any]:
        caches = "_validators", "_derivatives", "_validated_inputs"
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _original_names={})
        self._reset_caches()

    @property
    def groups(self) -> tuple[str, ...]:
        return self._groups

    def with_weights(self, weights: Any) -> "TorchModel":
        if not isinstance(weights, Mapping):
            return TorchModel(weights, *self._options)
        self.from_tree(weights)  # which refuses unknown names
        model = copy.copy(self)
        model._caller = copy_module(self._caller)
        tensors = {name: torch.as_tensor(np.array(as_array(w))) for name, w in weights.items()}
        model._caller.module.load_state_dict(tensors, strict=False)
        return model

    def _parameters(self) -> dict[str, Any]:
        return dict(self._caller.module.named_parameters())

    @property
    def trainable(self) -> Arrays:
        return [as_array(p) for p in self._parameters().values() if p.requires_grad]

    @property
    def group_of(self) -> tuple[int, ...]:
        return tuple(group for _, group in self._group_of)

    @property
    def frozen(self) -> dict[str, Any]:
        return self.from_tree(self._caller.module.state_dict())[1]

    def as_tree(self, arrays: Arrays, *, change: bool = False) -> dict[str, Any]:
        names = [name for name, p in self._parameters().items() if p.requires_grad]
        return dict(zip(names, arrays, strict=True))

    def from_tree(self, tree: Any) -> tuple[Arrays, dict[str, Any]]:
        given = dict(tree.named_parameters()) if isinstance(tree, torch.nn.Module) else tree
        if not isinstance(given, Mapping):
            raise ValueError("A PyTorch model's weights go in a dict, by their parameters' names.")
        if unknown := [name for name in given if name not in self._caller.module.state_dict()]:
            raise ValueError(f"The module has no parameter {name_some(unknown)}.")
        rest = {name: as_array(value) for name, value in given.items()}
        arrays = [rest.pop(n, None) for n, p in self._parameters().items() if p.requires_grad]
        tied = self._caller.module.named_parameters(remove_duplicate=False)
        for name in (name for name, p in tied if p.requires_grad):  # a state_dict repeats them
            rest.pop(name, None)
        return arrays, rest

    def derivative(
        self, x: Rows, *, least: DTypeLike = np.float32, grouped: bool = True
    ) -> TorchDerivative:
        check_not_traced(x)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(x)]
        is_wide = np.float64 in (least, *dtypes)
        is_wide |= any(p.dtype == torch.float64 for p in self._caller.parameters())
        is_wide &= jax.dtypes.canonicalize_dtype(float) == np.float64
        dtype = torch.float64 if is_wide else torch.float32
        validator, digest = self._get_validator(dtype), (dtype, value_key(jax.tree.leaves(x)))
        if digest not in self._validated_inputs:
            validator.check_inputs(x)
            self._validated_inputs.append(digest)
        key = row_signature(x), dtype, grouped
        if key not in self._derivatives:
            self._derivatives[key] = self._build_derivative(x, dtype, grouped)
            self._derivatives[key].returns_probabilities = validator.is_probability
        return self._derivatives[key]

    def _build_derivative(self, x: Rows, dtype: torch.dtype, grouped: bool) -> TorchDerivative:
        """Return the fastest derivative whose gradients equal those of plain autograd."""
        group_of, options, vectorized = dict(self._group_of), PlanOptions(), True
        planned_groups = {weight: group * grouped for weight, group in group_of.items()}

        def build_candidate(dtype: torch.dtype) -> TorchDerivative:
            runner = self._get_validator(dtype).runner
            return TorchDerivative(runner, planned_groups, x, options, vectorized=vectorized)

        while True:
            derivative = build_candidate(dtype)
            mismatched = compare_with_autograd(derivative, x, group_of)
            if mismatched and dtype != torch.float64:  # the cause may be rounding
                with float64():
                    self._get_validator(torch.float64).check_inputs(probe_rows(x))
                    mismatched = compare_with_autograd(build_candidate(torch.float64), x, group_of)
            if not mismatched:
                return derivative
            if not mismatched <= options.general:
                options = PlanOptions(options.general | mismatched)
            elif vectorized:
                vectorized = False
            else:
                raise ValueError(describe_mismatch(mismatched, group_of, self.groups))

    def _get_validator(self, dtype: torch.dtype) -> Validator:
        if dtype not in self._validators:
            caller = self._caller
            tensors = [*caller.parameters(), *caller.buffers()]
            if any(t.dtype != dtype for t in tensors if t.is_floating_point()):
                caller = copy_module(caller, dtype=dtype)
            self._validators[dtype] = Validator(Runner(caller), self._original_names)
        return self._validators[dtype]

    def _reset_caches(self) -> None:
        self._validators: dict[torch.dtype, Validator] = {}
        self._derivatives: dict[Any, TorchDerivative] = {}
        self._validated_inputs = collections.deque[Any](maxlen=MAX_VALIDATED_INPUTS)
