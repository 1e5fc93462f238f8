"""The only door to neural-tangents: release 0.6.5 on current JAX, without TensorFlow.

That release uses names which JAX has since removed. Its modules get a private `__import__`
that hands them views of JAX with those names restored. JAX itself is never changed.
"""

import builtins
import functools
import importlib
import importlib.machinery
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.core
import jax.extend
import jax.extend.core
import jax.interpreters.ad

from ntrf_jax.compat.programs import Step, trace
from ntrf_jax.compat.stax_layers import Layer, record_layers

_PACKAGE = "neural_tangents"


@functools.cache
def load_neural_tangents() -> Any:
    """Import and return `neural_tangents`, working on the installed JAX.

    After this call, ordinary `import neural_tangents` statements work too.
    """
    if importlib.machinery.PathFinder.find_spec(_PACKAGE) is None:
        raise ImportError(
            "This needs neural-tangents, without the TensorFlow that it declares. Install it with: "
            "pip install --no-deps neural-tangents==0.6.5"
        )
    # A failed plain import leaves half-initialized submodules behind.
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        package = importlib.import_module(_PACKAGE)
    finally:
        sys.meta_path.remove(finder)
    record_layers(package.stax)
    empirical = package._src.empirical
    empirical._eqn_vjp_fn = _transpose_equation
    # It asks for the size and dtype of shape descriptions, which jax.numpy no longer accepts.
    empirical.jnp = _View(jax.numpy, size=lambda x: math.prod(x.shape), dtype=lambda x: x.dtype)
    empirical._get_flops = lambda function, _, *a, **k: count_operations(function, *a, **k)
    package._src.predict.sp = _View(
        package._src.predict.sp, linalg=_View(package._src.predict.sp.linalg, eigvalsh=_eigenvalues)
    )
    return package


def kernel_fn_of(network: Layer) -> Callable[..., Any]:
    """Make a recorded network's `kernel_fn` again."""
    return network.built(load_neural_tangents().stax)[2]


class _View(ModuleType):
    """A module's attributes, with some added or replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __reduce__(self) -> tuple[Any, ...]:  # a pickled kernel_fn takes its globals along
        replaced = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return functools.partial(_View, **replaced), (self._module,)


class _Finder:
    """Finds the modules of neural-tangents as usual, and gives each the private import."""

    def __init__(self) -> None:
        self._views = _jax_views()

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType | SimpleNamespace:
        if level == 0 and fromlist and name in self._views:
            return self._views[name]
        module = builtins.__import__(name, globals, locals, fromlist, level)
        return self._views["jax"] if module is jax else module

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != _PACKAGE:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_with_views(module: ModuleType) -> None:
            if name != f"{_PACKAGE}.experimental":  # its only use of TensorFlow
                vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
                execute(module)

        spec.loader.exec_module = execute_with_views
        return spec


def _jax_views() -> dict[str, ModuleType | SimpleNamespace]:
    moved = ("Jaxpr", "JaxprEqn", "Literal", "Primitive", "Var")
    core = _View(
        jax.core, DShapedArray=None, **{name: getattr(jax.extend.core, name) for name in moved}
    )
    ad = _View(
        jax.interpreters.ad,
        zeros_like_p=object(),  # used only as a dictionary key
        linearize=_linearize,
        source_info_util=jax.extend.source_info_util,
        config=SimpleNamespace(jax_enable_checks=False),
    )
    interpreters = _View(jax.interpreters, ad=ad)
    util = SimpleNamespace(
        safe_zip=lambda *lists: list(zip(*lists, strict=True)),
        safe_map=lambda f, *lists: [f(*items) for items in zip(*lists, strict=True)],
    )
    api_util = SimpleNamespace(flatten_fun_nokwargs=_flatten_function)
    return {
        "jax": _View(jax, core=core, interpreters=interpreters, util=util, api_util=api_util),
        "jax.core": core,
        "jax.util": util,
        "jax.extend": _View(jax.extend, linear_util=SimpleNamespace(wrap_init=lambda f: f)),
        "jax.interpreters": interpreters,
        "jax.interpreters.ad": ad,
    }


def _linearize(function: Callable[..., Any], *primals: Any, has_aux: bool) -> tuple[Any, ...]:
    """What `ad.linearize` used to return: outputs, their tangents' status, a jaxpr, constants."""
    outputs, tangent_function = jax.linearize(function, *primals)
    program, constants = trace(tangent_function, *primals).program()
    traced = jax.make_jaxpr(lambda *args: program(*args, *constants, apply=_with_one_result))(
        *primals
    )
    unknown = SimpleNamespace(is_known=lambda: False)
    return outputs, [unknown] * len(outputs), traced.jaxpr, traced.consts


def _with_one_result(step: Step, *values: Any) -> list[Any]:
    """Structured derivatives know only operations that have one result."""
    if step.name != "split":
        return step(*values)
    ends = itertools.pairwise(itertools.accumulate(map(int, step.params["sizes"]), initial=0))
    return [jax.lax.slice_in_dim(values[0], a, b, axis=step.params["axis"]) for a, b in ends]


def _flatten_function(
    function: Callable[..., Any], input_tree: Any
) -> tuple[Callable[..., Any], Callable[[], Any]]:
    """The function on flat leaves, and a getter for its output's structure."""
    output_trees = []

    def flat(*leaves: Any) -> list[Any]:
        outputs, tree = jax.tree.flatten(function(*jax.tree.unflatten(input_tree, leaves)))
        output_trees.append(tree)
        return outputs

    return flat, lambda: output_trees[-1]


def count_operations(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """Return XLA's count of a function's floating-point operations, without running it."""
    analysis: Any = jax.jit(function).lower(*args, **kwargs).compile().cost_analysis()
    return analysis["flops"]


def _transpose_equation(equation: Any, cotangent: Any, *inputs: Any) -> Any:
    """Many operations no longer have a rule of the kind that neural-tangents looks up."""
    ad = jax.interpreters.ad
    if equation is None:
        return (cotangent,)
    unknown = {i: value.aval for i, value in enumerate(inputs) if ad.is_undefined_primal(value)}
    if isinstance(cotangent, ad.Zero):
        return [ad.Zero(unknown[i]) if i in unknown else None for i in range(len(inputs))]
    step = Step(equation.primitive, equation.params, (), ())

    def linear(own: dict[int, Any]) -> Any:
        return step(*(own.get(i, value) for i, value in enumerate(inputs)))[0]

    (results,) = jax.linear_transpose(linear, unknown)(cotangent)
    return [results.get(i) for i in range(len(inputs))]


def _eigenvalues(matrix: Any, eigvals: tuple[int, int]) -> Any:
    return importlib.import_module("scipy.linalg").eigvalsh(matrix, subset_by_index=eigvals)
