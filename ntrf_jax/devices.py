"""Which device a computation goes to. It follows `jax.default_device`."""

from typing import Any

import jax

_WITHOUT_FLOAT64 = ("tpu", "metal")


def default_device() -> Any:
    """Return the device of arrays that are not placed by hand."""
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def on_cpu() -> bool:
    """Whether to take the forms and sizes that suit a CPU, and not an accelerator."""
    return default_device().platform == "cpu"


def has_float64(device: Any) -> bool:
    """Whether a device can compute in float64."""
    return device.platform.lower() not in _WITHOUT_FLOAT64


def float64_device() -> Any:
    """Return the default device, or the host if that lacks float64."""
    if has_float64(device := default_device()):
        return device
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise RuntimeError(
            f"This needs float64, which runs on the CPU beside a {device.platform} device. "
            f"Allow it with JAX_PLATFORMS={device.platform},cpu."
        ) from None
