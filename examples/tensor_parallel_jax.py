"""A gated MLP over low-bit weights, split among all of JAX's devices by shard_map. Without GPUs:

JAX_NUM_CPU_DEVICES=4 python examples/tensor_parallel_jax.py
"""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import nybble

mesh = Mesh(jax.devices(), "model")
HIDDEN, SHARE = 256, 256
INNER = SHARE * mesh.size

keys = jax.random.split(jax.random.key(0), 4)
x = jax.random.normal(keys[0], (4, HIDDEN), jnp.float16)
gate, up, down = (
    nybble.quantize(jax.random.normal(key, (rows, columns)) / columns**0.5, "nvfp4")
    for key, (rows, columns) in zip(keys[1:], ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)), strict=True)
)


def share(start: int, stop: int) -> tuple[nybble.Weight, nybble.Weight]:
    """Some rows of gate and up, and the same columns of down."""
    return nybble.Weight.concat([gate.slice(0, start, stop), up.slice(0, start, stop)]), down.slice(1, start, stop)


def mlp(x: jax.Array, gate_up: nybble.Weight, down: nybble.Weight) -> jax.Array:
    return nybble.linear(nybble.linear(x, gate_up, activation="swiglu"), down, out_dtype=jnp.float32)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(P(), P("model")), out_specs=P())
def split_mlp(x: jax.Array, shares: tuple[nybble.Weight, nybble.Weight]) -> jax.Array:
    own = jax.tree.map(lambda array: array[0], shares)
    return jax.lax.psum(mlp(x, *own), "model")


# JAX cannot cut a packed weight, so the slices are stacked, and each device gets one of the stack.
shares = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(share(at, at + SHARE) for at in range(0, INNER, SHARE)))
y = split_mlp(jax.device_put(x, NamedSharding(mesh, P())), jax.device_put(shares, NamedSharding(mesh, P("model"))))

y, whole = jax.device_get((y, mlp(x, *share(0, INNER))))
difference = jnp.linalg.norm(y - whole) / jnp.linalg.norm(whole)
print(f"{mesh.size} devices, difference from the whole layer: {difference:.5f}")
