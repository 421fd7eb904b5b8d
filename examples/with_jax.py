"""A gated MLP over low-bit weights, under jit and grad, on JAX's default device."""

import jax
import jax.numpy as jnp

import nybble

keys = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(keys[0], (4, 256), jnp.float16)
matrices = {
    "gate_up": jax.random.normal(keys[1], (1024, 256)) / 16,
    "down": jax.random.normal(keys[2], (256, 512)) / 16,
}
weights = {name: nybble.quantize(matrix, "nvfp4") for name, matrix in matrices.items()}


@jax.jit
def mlp(x: jax.Array, weights: dict[str, nybble.Weight]) -> jax.Array:
    hidden = nybble.linear(x, weights["gate_up"], activation="swiglu")
    return nybble.linear(hidden, weights["down"], out_dtype=jnp.float32)


gate, up = jnp.split(x @ matrices["gate_up"].T, 2, axis=-1)
exact = (jax.nn.silu(gate) * up) @ matrices["down"].T
print(f"relative error: {jnp.linalg.norm(mlp(x, weights) - exact) / jnp.linalg.norm(exact):.3f}")
print("gradient:", jax.typeof(jax.grad(lambda x: mlp(x, weights).sum())(x)))
