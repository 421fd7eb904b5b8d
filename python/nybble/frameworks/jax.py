from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray


def to_numpy(x: jax.Array) -> NDArray[Any]:
    return np.asarray(x)


def like(array: NDArray[Any], x: jax.Array) -> jax.Array:
    """If `x` is spread over a mesh, each of its devices gets all of `array`."""
    is_on_mesh = isinstance(x.sharding, jax.NamedSharding)
    place = jax.NamedSharding(x.sharding.mesh, jax.sharding.PartitionSpec()) if is_on_mesh else _device(x)
    return jax.device_put(array.copy(), place)  # on the host, JAX may keep the buffer that it is given


def dtype_name(x: jax.Array) -> str:
    return str(x.dtype.name)


def cuda_device(x: jax.Array) -> int | None:
    device = _device(x)
    return int(device.local_hardware_id) if device.platform == "gpu" else None


def _device(x: jax.Array) -> jax.Device:
    return min(x.devices(), key=lambda device: device.id)
