"""Gives JAX four CPU devices, which is possible only before its first computation."""

from contextlib import suppress

with suppress(ModuleNotFoundError):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
