import copy
import pickle

import jax
import numpy as np
import optax
import pytest
from oracles import (
    all_pairs,
    assert_same_kernel,
    assert_trees_close,
    coin_flips,
    complexity,
    mean_kernel,
)
from zoo import N, normal, tokens

import ntrf_jax as ntrf

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    """Layers by name, and a function of the module and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def ready(module):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for p in module.parameters():
            p.copy_(
                torch.randn(p.shape, generator=generator)
                / max(1, p[0].numel() if p.ndim else 1) ** 0.5
            )
    return module.eval()


def autograd_pairs(module, x, call=None, chosen=lambda name: True):
    """The kernel of all pairs from one backward pass for each row and output of a whole batch."""
    inputs = jax.tree.map(torch.as_tensor, x)
    call = call or (lambda module, x: module(*jax.tree.leaves(x)))
    outputs = call(module, inputs)
    weights = [p for name, p in module.named_parameters() if p.requires_grad and chosen(name)]
    rows = []
    for value in outputs.reshape(-1):
        module.zero_grad()
        value.backward(retain_graph=True)
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in weights]
        rows.append(torch.cat([part.reshape(-1) for part in parts]))
    return all_pairs(
        torch.stack(rows).double().numpy().reshape(len(outputs), outputs[0].numel(), -1)
    )


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return F.linear(x, w)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w, 2 * g.T @ x


def tied():
    net = Net(lambda m, t: m.head(m.table(t).tanh().sum(1))[:, ::15], table=nn.Embedding(40, 16, 3))
    net.head = nn.Linear(16, 40)
    net.head.weight = net.table.weight
    return net


def experts(m, x):
    out = torch.zeros(len(x), 2)
    for i, expert in enumerate(m.experts):
        if (chosen := (x[:, 0] > 0) == i).any():
            out[chosen] = expert(x[chosen])
    return out


def branching(m, x):
    hidden = m.a(x.float())
    return m.b(
        torch.stack([h.tanh() if row[0] > 0 else h.sin() for row, h in zip(x, hidden, strict=True)])
    )


def either(m, x):
    return torch.stack([m.a(row) if row[0] > 0 else m.b(row) for row in x])


def checkpointed(reentrant):
    def run(m, x):
        return torch.utils.checkpoint.checkpoint(m.b, m.a(x), use_reentrant=reentrant)

    return Net(run, a=nn.Linear(3, 4), b=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)))


MODULES = {
    "mlp": lambda: (
        nn.Sequential(nn.Linear(6, 9), nn.ReLU(True), nn.LayerNorm(9), nn.Linear(9, 3)),
        normal(N, 6),
    ),
    "cnn": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 24, (2, 3), padding="same"),
            nn.BatchNorm2d(24),
            nn.ReLU(True),
            nn.MaxPool2d(2),
            nn.Conv2d(24, 48, 3, stride=2, padding=2, dilation=2, groups=2, padding_mode="reflect"),
            nn.PReLU(),
            nn.ConvTranspose2d(48, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
            nn.Flatten(),
            nn.Linear(64, 2),
        ),
        normal(N, 2, 6, 7),
    ),
    "attention": lambda: (
        Net(
            lambda m, t, pad: m.layer(
                (m.table(t) + m.places).transpose(0, 1), src_key_padding_mask=pad
            )[0, :, :2],
            table=nn.Embedding(50, 24, padding_idx=-1),
            places=nn.Parameter(torch.zeros(4, 24)),
            layer=nn.TransformerEncoderLayer(24, 2, 32),
        ),
        (np.maximum(tokens(4, 50), 49 * np.eye(N, 4, 1, int)), ~np.tri(N, 4, dtype=bool)),
    ),
    "cross attention": lambda: (
        Net(
            lambda m, x: m.mix(x[:, :1], x, x)[0][:, 0, :2],
            mix=nn.MultiheadAttention(16, 2, batch_first=True),
        ),
        normal(N, 3, 16),
    ),
    "tied": lambda: (tied(), tokens(3, 40).astype(int)),
    "shared": lambda: (
        Net(
            lambda m, x: m.a(torch.addmm(m.a.bias, m.a(x).tanh(), m.a.weight) @ m.a.weight.data)[
                :, 0
            ],
            a=nn.Linear(9, 9),
        ),
        normal(N, 9),
    ),
    "recurrent": lambda: (
        Net(
            lambda m, x: m.a(m.b(x)[0], torch.zeros(1, len(x), 2))[0][:, -1],
            a=nn.GRU(4, 2, batch_first=True),
            b=nn.LSTM(3, 4, batch_first=True),
        ),
        normal(N, 4, 3),
    ),
    "custom rule": lambda: (
        Net(lambda m, x: Doubled.apply(m.a(x).tanh(), m.a.weight)[:, :2], a=nn.Linear(4, 4)),
        normal(N, 4),
    ),
    "weight norm": lambda: (
        nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), nn.Tanh(), nn.Flatten()
        ),
        normal(N, 2, 3),
    ),
    "branching": lambda: (Net(branching, a=nn.Linear(3, 5), b=nn.Linear(5, 2)), normal(N, 3)),
    "either layer": lambda: (Net(either, a=nn.Linear(3, 2), b=nn.Linear(3, 2)), normal(N, 3)),
    "experts": lambda: (
        Net(experts, experts=nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])),
        normal(N, 3),
    ),
    "checkpoint": lambda: (checkpointed(False), normal(N, 3)),
    "reentrant checkpoint": lambda: (checkpointed(True), normal(N, 3)),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_match_autograd(name):
    module, x = MODULES[name]()
    full, model = autograd_pairs(ready(module), x), ntrf.as_model(module)
    with torch.no_grad():
        assert_same_kernel(ntrf.empirical_ntk(model, x), mean_kernel(full))
    later = jax.tree.map(lambda leaf: torch.as_tensor(leaf[2:]), x)
    assert_same_kernel(ntrf.layer_ntks(model, x, later, outputs="all").sum(axis=0), full[:, 2:])
    if name in ("mlp", "cnn", "attention", "cross attention", "tied", "shared", "branching"):
        derivative = model.derivative(x)
        written = {
            derivative.names[i]
            for i, _ in derivative.plan.general
            if derivative.weights[i].ndim > 1
        }
        assert written <= {"module.places"}


def test_frozen_weights_and_names_choose_what_is_differentiated():
    module, x = MODULES["mlp"]()
    ready(module)[2].requires_grad_(False)
    assert ntrf.as_model(module).groups == ("0", "3")
    assert_same_kernel(
        ntrf.empirical_ntk(ntrf.as_model(module), x), mean_kernel(autograd_pairs(module, x))
    )
    biases = mean_kernel(autograd_pairs(module, x, chosen=lambda name: "bias" in name))
    assert_same_kernel(ntrf.empirical_ntk(ntrf.as_model(module, trainable="bias"), x), biases)
    with pytest.raises(ValueError, match="no weight matches '2'"):
        ntrf.as_model(module, trainable="2")


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.BatchNorm1d(3), nn.Softmax(dim=0)], ids=str)
def test_random_or_mixing_modules_are_refused_and_left_untouched(layer):
    module = nn.Sequential(nn.Linear(3, 3), layer, nn.Linear(3, 1))
    nn.init.zeros_(module[2].weight)
    state, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with pytest.raises(ValueError, match=r"not independent.*module\.eval\(\)"):
        ntrf.empirical_ntk(ntrf.as_model(module), normal(1, 3))
    torch.testing.assert_close(module.state_dict(), state)
    assert module.training
    assert torch.equal(seed, torch.get_rng_state())


def test_half_precision_accumulates_in_float32():
    model = ntrf.as_model(nn.Linear(784, 1, bias=False).half())
    assert ntrf.empirical_ntk(model, torch.full((1, 784), 16.0).half()).item() == 200_704


def test_a_model_is_a_snapshot_and_refuses_tracing():
    module, x = MODULES["mlp"]()
    model, expected = ntrf.as_model(ready(module)), mean_kernel(autograd_pairs(module, x))
    nn.init.ones_(module[3].weight)
    assert_same_kernel(ntrf.empirical_ntk(model, x), expected)
    moved = model.with_weights(module)
    assert_same_kernel(ntrf.empirical_ntk(moved, x), mean_kernel(autograd_pairs(module, x)))
    with pytest.raises(TypeError, match="not under jit"):
        jax.jit(lambda x: ntrf.empirical_ntk(model, x))(x)


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
def test_bounds_and_estimators_work_in_float64(route):
    module, x, y = ready(MODULES["mlp"]()[0]), normal(30, 6), coin_flips(0, 30)
    model = ntrf.as_model(module)
    kernel = mean_kernel(autograd_pairs(module.double(), x.astype(float)))
    bound = ntrf.ntk_bound(torch.as_tensor(x), y, kernel=model, route=route, tolerance=1e-9)
    assert bound.complexity == pytest.approx(complexity(kernel, y), rel=1e-8)
    fitted = pickle.loads(pickle.dumps(ntrf.NTKRegressor(kernel=model, route=route).fit(x, y)))
    expected = ntrf.NTKRegressor(kernel="precomputed").fit(kernel, y).predict(kernel)
    np.testing.assert_allclose(fitted.predict(x), expected, atol=1e-3)


def test_a_hugging_face_classifier_takes_its_tokenizers_output():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    module = ready(transformers.BertForSequenceClassification(config))
    x = {"input_ids": tokens(4, 50).astype(int), "attention_mask": np.tri(N, 4, dtype=int)}
    expected = mean_kernel(autograd_pairs(module, x, lambda m, x: m(**x).logits))
    assert_same_kernel(
        ntrf.empirical_ntk(ntrf.as_model(module), transformers.BatchEncoding(x)), expected
    )


def test_pytorch_gives_the_linearized_results_of_the_same_model_in_jax():
    module = ready(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)))
    params = {name: p.detach().numpy() for name, p in module.named_parameters()}

    def apply_fn(p, x):
        hidden = jax.numpy.tanh(x @ p["0.weight"].T + p["0.bias"][None])
        return hidden @ p["2.weight"].T + p["2.bias"][None]

    x, y, key, adam = normal(300, 4), np.arange(300) % 3, jax.random.key(0), optax.adam(0.01)

    def results(model, x, y):
        run = ntrf.ntrf_sgd(key, model, x, y, step_size=0.05, held_out=(x[:9], y[:9]))
        trained = ntrf.train(key, model, x, y, optimizer=adam, model="ntrf", batch_size=64)
        bounds = [
            ntrf.ntrf_bound(model, x[:40], y[:40], [0.1, 2], route=route).upper
            for route in ("dense", "matrix_free")
        ]
        outputs = ntrf.ntrf_forward(model, ntrf.displacement(model, run.last), x)
        return run, trained, bounds, outputs

    model = ntrf.as_model(module)
    twin = ntrf.as_model(apply_fn, params, groups=lambda name: name[0])
    found = results(model, torch.tensor(x), torch.tensor(y))
    assert_trees_close(found, results(twin, x, y), 1e-3)
    moved = model.with_weights(found[0].last)
    assert_trees_close(moved.trainable, [found[0].last[name] for name in params], 0)
    assert not any(map(np.any, ntrf.displacement(model, module.state_dict()).values()))
    for refused in (
        lambda: ntrf.sgd(key, model, x, y, step_size=0.1),
        lambda: ntrf.train(key, model, x, y, optimizer=adam),
    ):
        with pytest.raises(TypeError, match="Train the module itself in PyTorch"):
            refused()
