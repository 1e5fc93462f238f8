"""The Flax models of the benchmark."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Mlp(nn.Module):
    """784-512-512-10, with biases."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(512)(x))
        return nn.Dense(10)(x)


class Cnn(nn.Module):
    """3 × 3 convolutions of 32 and 64 channels, each pooled; then 128 units and 10 outputs."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


class ResNet18(nn.Module):
    """The version for 32 × 32 images, with running statistics and one output."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, channels: int, size: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(channels, (size, size), stride, size // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.relu(layer(x, 64, 3))
        for channels in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = channels // x.shape[-1]
            branch = layer(nn.relu(layer(x, channels, 3, stride)), channels, 3)
            x = nn.relu(branch + (x if stride == 1 else layer(x, channels, 1, stride)))
        return nn.Dense(1)(x.mean(axis=(1, 2)))


class Transformer(nn.Module):
    """Four layers of width 256, with 4 heads and 1,024 hidden units, on 30,000 words."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        x = nn.Embed(30_000, 256)(tokens) + nn.Embed(length, 256)(jnp.arange(length))
        for _ in range(4):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(1)(nn.LayerNorm()(x).mean(axis=1))


NETWORKS = {"mlp": Mlp, "cnn": Cnn, "resnet": ResNet18, "transformer": Transformer}
