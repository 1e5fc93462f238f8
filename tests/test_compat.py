"""Each workaround is right, and where a test can tell, still needed."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ntrf_jax.compat.cpu_steps import apply_step
from ntrf_jax.compat.programs import trace

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are for XLA on a CPU")


def compiled_text(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 3), (2, 2), "SAME"),
        ((1, 2), (2, 3), "SAME"),
        ((3, 2), (1, 1), "VALID"),
    ],
)
def test_unpooling_breaks_ties_as_jax_does(window, strides, padding):
    def gradient(x):
        pooled, pull = jax.vjp(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, window, strides, padding), x
        )
        return pull(jnp.arange(1.0, pooled.size + 1).reshape(pooled.shape))

    x = np.random.default_rng(0).integers(3, size=(7, 8)).astype(np.float32)
    program, _ = trace(gradient, x).program()
    np.testing.assert_array_equal(jax.jit(lambda x: program(x, apply=apply_step))(x), gradient(x))


@on_a_cpu
def test_xla_still_leaves_a_convolution_in_a_loop_as_it_is():
    """When this fails, `cpu_steps` need not rearrange convolutions."""

    def looped(x, w):
        axes = "NCW", "OIW", "NCW"
        return lax.map(lambda x: lax.conv_general_dilated(x, w, (1,), "SAME", None, None, axes), x)

    assert "dim_labels=bf0_oi0" in compiled_text(
        looped, np.ones((3, 2, 8, 9), "f"), np.ones((8, 8, 3), "f")
    )


def test_neural_tangents_still_needs_its_door():
    """When this fails, a plain import can replace `load_neural_tangents`."""
    plain = subprocess.run(
        [sys.executable, "-c", "import neural_tangents"], capture_output=True, check=False
    )
    assert re.search(b"ImportError|AttributeError|No module named 'tensorflow'", plain.stderr)
