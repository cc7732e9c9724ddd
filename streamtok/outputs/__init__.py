"""Outputs: host batches become the arrays of one framework, on one device.

A framework is imported only when its output is asked for.
"""

from typing import Any

from streamtok.errors import needing_extra
from streamtok.outputs.host import Output

__all__ = ["Output", "check_output", "open_output", "sharding_ranks"]


def open_output(kind: str, device: Any) -> Output:
    """Check `kind` and `device`, and make the output for one loop.

    Call it on the caller's thread: that is the thread whose current device "cuda" means.
    """
    if kind == "numpy":
        if device is not None:
            raise ValueError("NumPy has no devices. Leave out device, or use 'torch' or 'jax'.")
        return Output()
    if kind == "torch":
        from streamtok.outputs.to_torch import open_torch

        return open_torch(device)
    if kind == "jax":
        with needing_extra("jax", "output='jax'"):
            from streamtok.outputs.to_jax import JaxOutput
        return JaxOutput(device)
    raise ValueError(f"output must be 'torch', 'numpy' or 'jax', not {kind!r}.")


def check_output(kind: str, device: Any) -> None:
    """Refuse what `open_output` would, without starting CUDA."""
    if kind == "torch":
        from streamtok.outputs.to_torch import checked_device

        checked_device(device)
    else:
        open_output(kind, device)


def sharding_ranks(
    kind: str, device: Any, given: tuple[int, int] | None, *, has_short_batches: bool
) -> tuple[int, int] | None:
    """Return the ranks that a JAX sharding implies, if any, and refuse what contradicts it."""
    if kind != "jax":
        return None
    from streamtok.outputs.to_jax import data_ranks

    return data_ranks(device, given, has_short_batches=has_short_batches)
