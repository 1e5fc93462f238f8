"""The benchmark's models in PyTorch, with the same weights, and PyTorch's ways to their NTK."""

# pyright: reportMissingImports=false

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from nngeometry.gram import GramMatrix
from torch import nn
from torch.nn import functional
from torchjd.autogram import Engine

from benchmarks.tiled import Tiled, by_jacobians

Layers = Callable[[str], nn.Module]


def _layer(name: str, values: dict[str, Any]) -> nn.Module:
    """Return the PyTorch twin of a Flax layer. A convolution's stride is set by its user."""
    own = {key: torch.tensor(np.asarray(value)) for key, value in values.items()}
    if "embedding" in own:
        return nn.Embedding.from_pretrained(own["embedding"], freeze=False)
    if "scale" in own:
        width, weight = len(own["scale"]), own["scale"]
        layer = nn.BatchNorm2d(width) if name.startswith("Batch") else nn.LayerNorm(width, 1e-6)
    elif name.startswith("Conv"):
        weight = own["kernel"].permute(3, 2, 0, 1)
        size = weight.shape[2]
        layer = nn.Conv2d(weight.shape[1], len(weight), size, padding=size // 2, bias="bias" in own)
    else:
        weight = own["kernel"].reshape(-1, own["bias"].numel()).T
        layer = nn.Linear(weight.shape[1], len(weight))
    state = {"weight": weight} | ({"bias": own["bias"].ravel()} if "bias" in own else {})
    layer.load_state_dict(state, strict=False)
    return layer


class Twin(nn.Module):
    """A Flax model's twin. Flax numbers layers as they are made, so the outer of two is first."""

    def __init__(self, name: str, params: dict[str, Any]) -> None:
        super().__init__()
        self.run, self.layers = _FORWARDS[name], nn.ModuleDict()
        for layer, values in params.items():
            parts = values if "query" in values else {"": values}
            self.layers.update({layer + part: _layer(layer, own) for part, own in parts.items()})
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.run(self.layers.__getitem__, x)


def _mlp(layer: Layers, x: torch.Tensor) -> torch.Tensor:
    return layer("Dense_2")(layer("Dense_1")(layer("Dense_0")(x).relu()).relu())


def _cnn(layer: Layers, x: torch.Tensor) -> torch.Tensor:
    x = x.permute(0, 3, 1, 2)
    for i in range(2):
        x = functional.max_pool2d(layer(f"Conv_{i}")(x).relu(), 2)
    return layer("Dense_0")(layer("Dense_1")(x.permute(0, 2, 3, 1).flatten(1)).relu())


def _resnet(layer: Layers, x: torch.Tensor) -> torch.Tensor:
    numbers = iter(range(20))

    def step(x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        convolution: Any = layer(f"Conv_{(i := next(numbers))}")
        convolution.stride = stride, stride
        return layer(f"BatchNorm_{i}")(convolution(x))

    x = step(x.permute(0, 3, 1, 2)).relu()
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        x = (step(step(x, stride).relu()) + (x if stride == 1 else step(x, stride))).relu()
    return layer("Dense_0")(x.mean((2, 3)))


def _transformer(layer: Layers, tokens: torch.Tensor) -> torch.Tensor:
    x = layer("Embed_0")(tokens) + layer("Embed_1")(torch.arange(tokens.shape[1]).expand_as(tokens))
    for i in range(4):
        name, normed = f"MultiHeadDotProductAttention_{i}", layer(f"LayerNorm_{2 * i}")(x)
        parts = (layer(name + part)(normed) for part in ("query", "key", "value"))
        q, k, v = (part.unflatten(2, (4, 64)).transpose(1, 2) for part in parts)
        x = x + layer(name + "out")(((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2))
        hidden = layer(f"Dense_{2 * i + 1}")(layer(f"LayerNorm_{2 * i + 1}")(x))
        x = x + layer(f"Dense_{2 * i}")(functional.gelu(hidden, approximate="tanh"))
    return layer("Dense_8")(layer("LayerNorm_8")(x).mean(1))


_FORWARDS = {"mlp": _mlp, "cnn": _cnn, "resnet": _resnet, "transformer": _transformer}


class Sentences(nn.Module):
    """all-MiniLM-L6-v2 with mean pooling, and a fixed random readout."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        name, options = "sentence-transformers/all-MiniLM-L6-v2", {"attn_implementation": "eager"}
        self.encoder = transformers.AutoModel.from_pretrained(
            name, add_pooling_layer=False, **options
        )
        self.readout = torch.randn(384, 1, generator=torch.Generator().manual_seed(0)) / 384**0.5
        self.eval()

    def forward(self, x: dict[str, torch.Tensor]) -> torch.Tensor:
        # A mask that is expanded beforehand spares the peers a branch, which vmap would refuse.
        ids, mask = x["input_ids"], x["attention_mask"]
        options = {
            "position_ids": torch.arange(ids.shape[1]).expand_as(ids),
            "token_type_ids": 0 * ids,
        }
        hidden = self.encoder(ids, (mask[:, None, None] - 1) * 1e30, **options).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) @ self.readout


def _tensors(x: Any) -> Any:
    return jax.tree.map(lambda leaf: torch.tensor(np.asarray(leaf)), x)


def torch_func(module: nn.Module, k: int) -> Tiled:
    params = {name: weight.detach() for name, weight in module.named_parameters()}

    def outputs(params: Any, row: Any) -> torch.Tensor:
        return torch.func.functional_call(module, params, (jax.tree.map(lambda a: a[None], row),))[
            0
        ]

    def jacobians(x: Any) -> list[np.ndarray]:
        found = torch.func.vmap(torch.func.jacrev(outputs), (None, 0))(params, _tensors(x))
        return [j.contiguous().numpy() for j in found.values()]

    return by_jacobians("`torch.func`", jacobians, k * sum(w.numel() for w in params.values()), k)


def _from_unions(name: str, tile: int, gram: Callable[[Any], torch.Tensor]) -> Tiled:
    """For a peer that has only the kernel of rows with themselves."""

    def pair(a: Any, b: Any) -> np.ndarray:
        both = a if b is None else jax.tree.map(lambda p, q: np.concatenate([p, q]), a, b)
        values = gram(_tensors(both)).detach().numpy()
        return values if b is None else values[: len(values) // 2, len(values) // 2 :]

    return Tiled(name, tile, pair, joins=True)


class _Affine(nn.Module):
    """Batch normalization with its first statistics, in a form that torchjd accepts."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.gain = norm.weight, norm.bias, (1 + norm.eps) ** -0.5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (self.gain * self.weight[:, None, None]) + self.bias[:, None, None]


def torchjd(module: nn.Module, k: int, tile: int) -> Tiled:
    if isinstance(module, Twin):
        norms = {name: layer for name, layer in module.layers.items() if "Batch" in name}
        module.layers.update({name: _Affine(layer) for name, layer in norms.items()})
    engine = Engine(module, batch_dim=0)

    def gram(x: Any) -> torch.Tensor:
        return torch.stack([engine.compute_gramian(module(x)[:, o]) for o in range(k)]).mean(0)

    return _from_unions("torchjd", tile, gram)


def nngeometry(module: nn.Module, k: int, tile: int) -> Tiled:
    def of_output(x: torch.Tensor, o: int) -> torch.Tensor:
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=len(x))
        matrix = GramMatrix(module, loader, function=lambda x: module(x)[:, o : o + 1])
        return matrix.to_torch().reshape(len(x), len(x))

    return _from_unions("nngeometry", tile, lambda x: sum(of_output(x, o) / k for o in range(k)))  # pyright: ignore
