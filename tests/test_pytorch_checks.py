"""Modules that a list of supported layers would miss, and the state that a call must leave."""

import copy
import functools
import pickle
import types

import cloudpickle
import numpy as np
import pytest
from oracles import all_pairs, assert_same_kernel, coin_flips, complexity, mean_kernel
from test_pytorch import F, Net, autograd_pairs, nn, ready, torch
from zoo import N, normal, tokens

import ntrf_jax as ntrf
from ntrf_jax.models.uses import Product

X = normal(N, 3)


def compute_kernel(module, x=X, *others, **options):
    return ntrf.empirical_ntk(ntrf.as_model(module), x, *others, **options)


def build_mlp(input_size=3):
    return nn.Sequential(
        nn.Linear(input_size, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
    )


def compute_gradient(u, x):
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]


def compute_second_derivative(m, x):
    x = x.clone().detach().requires_grad_(True)
    return compute_gradient(compute_gradient(m.u(x), x)[:, :1], x)[:, :1]


def compute_burgers_residual(m, x):
    space, time = x[:, :1].clone(), x[:, 1:].clone()
    space.requires_grad = time.requires_grad = True
    u = m.u(torch.cat([space, time], dim=1))
    u_x = compute_gradient(u, space)
    return compute_gradient(u, time)[:, :1] + u * u_x - 0.01 * compute_gradient(u_x, space)


def compute_under_enable_grad(m, x):
    with torch.enable_grad():
        u = m.u(x.requires_grad_())
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0] + u


def compute_with_variable(m, x):
    x = torch.autograd.Variable(x.detach(), requires_grad=True)
    return compute_gradient(m.u(x), x)


def compute_with_dual_numbers(m, x):
    with torch.autograd.forward_ad.dual_level():
        u = m.u(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        return torch.autograd.forward_ad.unpack_dual(u).tangent


def compute_on_interior_only(m, x):
    """Only one row, which is no probe row, has a derivative in its output."""
    x = x.detach().requires_grad_()
    u = m.u(x)
    return torch.where(x[:, :1] == X[1, 0], compute_gradient(u, x)[:, :1], u)


PINNS = {
    "second derivative": compute_second_derivative,
    "burgers": compute_burgers_residual,
    "enable_grad": compute_under_enable_grad,
    "caller sets requires_grad": lambda m, x: compute_gradient(m.u(x), x),
    "Variable": compute_with_variable,
    "dual numbers": compute_with_dual_numbers,
    "interior only": compute_on_interior_only,
    "func.grad": lambda m, x: torch.func.grad(lambda x: m.u(x).sum())(x),
    "func.jvp": lambda m, x: sum(torch.func.jvp(m.u, (x,), (torch.ones_like(x),))),
    "func.hessian": lambda m, x: torch.func.vmap(torch.func.hessian(m.u))(x)[:, 0, 0],
    "functional.jacobian": lambda m, x: torch.autograd.functional.jacobian(
        lambda x: m.u(x).sum(), x, create_graph=True
    ),
}


@pytest.mark.parametrize("name", PINNS)
def test_derivatives_with_respect_to_the_inputs_match_autograd(name):
    module = ready(Net(PINNS[name], u=build_mlp()))
    needs_grad = name == "caller sets requires_grad"
    expected = autograd_pairs(module, X, lambda m, x: m(x.clone().requires_grad_(needs_grad)))
    with torch.no_grad():
        assert_same_kernel(compute_kernel(module, outputs="all"), expected)


def test_the_slope_of_a_linear_layer_has_a_kernel_of_ones():
    module = Net(PINNS["func.grad"], u=nn.Linear(1, 1, bias=False))
    np.testing.assert_array_equal(compute_kernel(module, X[:, :1]), np.ones((N, N)))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_derivative_by_backward_equals_that_by_grad():
    def compute_by_backward(m, x):
        x = x.detach().requires_grad_()
        m.u(x).sum().backward(create_graph=True)
        return x.grad

    u = ready(build_mlp())
    expected = mean_kernel(autograd_pairs(Net(PINNS["func.grad"], u=u), X))
    assert_same_kernel(compute_kernel(Net(compute_by_backward, u=u)), expected)


def test_a_physics_informed_output_works_in_the_bound_and_the_linearization():
    module, y = ready(Net(compute_burgers_residual, u=build_mlp())), coin_flips(0, N)
    model = ntrf.as_model(module)
    expected = mean_kernel(autograd_pairs(module.double(), X.astype(float)))
    assert ntrf.ntk_bound(X, y, kernel=model).complexity == pytest.approx(complexity(expected, y))
    outputs = module(torch.tensor(X).double()).detach()[:, 0]
    np.testing.assert_allclose(ntrf.ntrf_forward(model, None, X), outputs, atol=1e-5)


def build_with_closure():
    net = Net(lambda m, x: m.b(m.act(x)), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    net.act = lambda x: net.a(x).tanh()
    return net


def build_with_hook():
    net = Net(lambda m, x: m.a(x).tanh(), a=nn.Linear(3, 2), adapter=nn.Linear(3, 2))
    adapter = net.adapter
    net.a.register_forward_hook(lambda _, inputs, output: output + adapter(inputs[0]))
    return net


def build_with_patched_forward():
    net = Net(lambda m, x: m.a(x).tanh(), a=nn.Linear(3, 2), gain=nn.Parameter(torch.ones(2)))
    original, gains = net.a.forward, {"gain": [net.gain]}
    net.a.forward = functools.partial(lambda f, x, gains=gains: f(x) * gains["gain"][0], original)
    return net


def build_with_global():
    namespace = {"head": nn.Linear(3, 2)}
    subclass = type("Global", (nn.Module,), {"forward": eval("lambda _, x: head(x)", namespace)})
    net = subclass()
    net.head = namespace["head"]
    return net


def apply_cached_weight(m, x):
    if not hasattr(m, "w"):
        m.w = 2 * m.a.weight
    return m.b(F.linear(x, m.w).tanh())


def apply_deeply_cached_weight(m, x):
    return m.b(F.linear(x, m.cache.values.setdefault("w", 2 * m.a.weight)).tanh())


def store_activations(m, x):
    m.last = {"hidden": [m.a(x)]}
    return m.b(m.last["hidden"][0].tanh())


def build_two_layers(function, **parts):
    return Net(function, a=nn.Linear(3, 4), b=nn.Linear(4, 2), **parts)


INDIRECT = {
    "closure": build_with_closure,
    "hook": build_with_hook,
    "patched forward": build_with_patched_forward,
    "global": build_with_global,
    "cache": lambda: build_two_layers(apply_cached_weight),
    "nested cache": lambda: build_two_layers(
        apply_deeply_cached_weight, cache=types.SimpleNamespace(values={})
    ),
    "activation": lambda: build_two_layers(store_activations),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_indirect_weights_count_and_the_module_is_untouched(name):
    expected = mean_kernel(autograd_pairs(ready(INDIRECT[name]()), X))
    module = ready(INDIRECT[name]())
    if name == "activation":
        module(torch.tensor(X))
    attributes = [dict(vars(part)) for part in module.modules()]
    model = ntrf.as_model(module)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()  # the snapshot must not follow
    assert_same_kernel(ntrf.empirical_ntk(model, X), expected)
    assert all(parameter.grad is None for parameter in module.parameters())
    for part, before in zip(module.modules(), attributes, strict=True):
        assert {k: id(v) for k, v in vars(part).items()} == {k: id(v) for k, v in before.items()}


def test_a_closure_follows_new_weights_and_survives_pickling():
    module = ready(build_with_closure())
    model = pickle.loads(cloudpickle.dumps(ntrf.as_model(module)))
    nn.init.ones_(module.a.weight)
    moved = model.with_weights({"a.weight": module.a.weight})
    assert_same_kernel(ntrf.empirical_ntk(moved, X), mean_kernel(autograd_pairs(module, X)))


def test_weights_that_autograd_cannot_follow_are_refused_by_name():
    cached = build_two_layers(apply_cached_weight)
    cached(torch.tensor(X))
    holder = types.SimpleNamespace(layer=nn.Linear(3, 2))
    hidden = Net(lambda _, x: holder.layer(x), head=holder.layer)
    unregistered = Net(
        lambda m, x: m.layers[0](m.a(x)), a=nn.Linear(3, 3), layers=[nn.Linear(3, 2)]
    )
    for module, message in (
        (cached, r"computed from a\.weight"),
        (hidden, r"reaches head\.weight"),
        (unregistered, r"shape \(2, 3\) that is not in module\.parameters"),
    ):
        with pytest.raises(ValueError, match=message):
            compute_kernel(module)
        assert all(parameter.grad is None for parameter in module.parameters())


def test_a_group_with_wrong_factors_takes_the_general_path(monkeypatch):
    factors = Product.factors

    def corrupt_factors(self, inputs, backward):
        return factors(self, inputs * (2 if inputs.shape[-1] == 11 else 1), backward)

    monkeypatch.setattr(Product, "factors", corrupt_factors)
    module, x = ready(build_mlp(11)), normal(N, 11)
    assert_same_kernel(compute_kernel(module, x), mean_kernel(autograd_pairs(module, x)))


def test_rows_that_interact_only_in_the_backward_pass_are_refused_by_group():
    def center_gradient(m, x):
        hidden = m.a(x)
        return m.b(hidden - hidden.mean(0) + hidden.mean(0).detach())

    with pytest.raises(ValueError, match="per-example gradients of a do not add up"):
        compute_kernel(build_two_layers(center_gradient))


def trim_and_average(m, x):
    length = int((x != 0).any(2).sum(1).max())
    return m.a(x[:, :length]).tanh().mean(1)


def test_rows_are_checked_on_the_users_own_values_and_batch_size():
    x = np.clip(normal(200, 3), -2, 2)
    outlier, sequences = x.copy(), normal(200, 4, 3)
    outlier[77, 1], sequences[131, 2:] = 9, 0
    for function, harmless, harmful in (
        (lambda m, x: m.a(x / max(abs(x).max(), 3)), x, outlier),
        (lambda m, x: m.a(x - x.mean(0) if len(x) > 150 else x), x[:150], x),
        (trim_and_average, sequences[:100], sequences),
    ):
        model = ntrf.as_model(Net(function, a=nn.Linear(3, 2)))
        ntrf.empirical_ntk(model, harmless)
        with pytest.raises(ValueError, match=r"not independent.*batch of 200 rows"):
            ntrf.empirical_ntk(model, harmless, harmful)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_lower_the_precision(dtype):
    def run_under_autocast(m, x):
        with torch.autocast("cpu", dtype):
            return m.u(x)

    module = ready(build_mlp())
    expected = mean_kernel(autograd_pairs(module, X))
    assert_same_kernel(compute_kernel(Net(run_under_autocast, u=module)), expected, 2e-6)
    assert not torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", dtype):
        assert_same_kernel(compute_kernel(module), expected, 2e-6)
        assert torch.is_autocast_enabled("cpu")


def get_precisions():
    backends = torch.backends
    operations = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    return [operation.fp32_precision for operation in operations], backends.cudnn.enabled


@pytest.mark.parametrize("setting", ["high", "medium", "ieee", "tf32"])
def test_products_run_at_full_precision_and_the_setting_is_restored(setting):
    seen, initial = [], get_precisions()
    module = Net(lambda m, x: seen.append(get_precisions()[0]) or m.a(x), a=nn.Linear(3, 1))
    is_legacy = setting in ("high", "medium")
    try:
        if is_legacy:
            torch.set_float32_matmul_precision(setting)
        else:
            torch.backends.fp32_precision = setting
        expected = get_precisions()
        assert_same_kernel(compute_kernel(module), X @ X.T + 1)
        assert get_precisions() == expected
        assert not is_legacy or torch.get_float32_matmul_precision() == setting
    finally:
        if is_legacy:
            torch.set_float32_matmul_precision("highest")
            torch.backends.cuda.matmul.fp32_precision = "none"
            torch.backends.mkldnn.matmul.fp32_precision = "none"
        torch.backends.fp32_precision = "none"
    assert get_precisions() == initial
    assert {precision for precisions in seen for precision in precisions} == {"ieee"}


def test_a_compiled_module_runs_eagerly():
    graphs, module = [], ready(build_mlp())
    compiled = torch.compile(copy.deepcopy(module), backend=lambda g, _: graphs.append(g) or g)
    assert_same_kernel(compute_kernel(compiled), mean_kernel(autograd_pairs(module, X)))
    assert not graphs


def compute_jacobian(module, x):
    rows = [
        torch.autograd.grad(value, list(module.parameters()), retain_graph=True)
        for value in module(torch.as_tensor(x)).reshape(-1)
    ]
    flat = [torch.cat([gradient.ravel() for gradient in row]) for row in rows]
    return torch.stack(flat).double().numpy().reshape(len(x), len(rows) // len(x), -1)


@pytest.mark.parametrize("lengths", [(5, 7), (4, 1)])
def test_sequences_of_different_lengths_have_a_kernel(lengths):
    def encode_tokens(m, ids):
        hidden = m.layer(m.table(ids) + m.positions[: ids.shape[1]])
        return m.head(m.conv(hidden.mT).mean(2))

    layers = {"table": nn.Embedding(50, 8), "positions": nn.Parameter(torch.zeros(7, 8))}
    layers |= {"layer": nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)}
    module = ready(
        Net(encode_tokens, **layers, conv=nn.Conv1d(8, 4, 3, padding=1), head=nn.Linear(4, 2))
    )
    x1, x2 = (tokens(length, 50, seed=length) for length in lengths)
    full = all_pairs(np.concatenate([compute_jacobian(module, x) for x in (x1, x2)]))
    assert_same_kernel(compute_kernel(module, x1, x2), mean_kernel(full)[:N, N:])


@pytest.mark.parametrize(("size", "layer"), [(3, nn.Softmax(dim=1)), (1, nn.Sigmoid())], ids=str)
def test_probabilities_have_a_kernel_but_are_refused_as_logits(size, layer):
    module = nn.Sequential(nn.Linear(3, size), layer)
    assert_same_kernel(compute_kernel(module), mean_kernel(autograd_pairs(module, X)))
    with pytest.raises(ValueError, match="Return the logits"):
        ntrf.ntrf_bound(ntrf.as_model(module), X, np.ones(N), 1)


def test_a_frozen_module_is_refused_with_the_flag_to_set():
    with pytest.raises(ValueError, match=r"requires_grad_\(True\)"):
        ntrf.as_model(build_mlp().requires_grad_(False))
