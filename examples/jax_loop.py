"""Train a bigram model in JAX, with each batch shared out among all the devices.

    python -m examples.jax_loop
    JAX_NUM_CPU_DEVICES=4 python -m examples.jax_loop    # several devices without an accelerator

On several hosts, call `jax.distributed.initialize()` first. The pipeline takes its rank from the
sharding, and `batch_size` counts one host's rows.
"""

from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import streamtok as st

VOCAB_SIZE = 64


def loss_of(table: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(table[batch["inputs"]])
    losses = -jnp.take_along_axis(log_probabilities, batch["targets"][..., None], axis=-1)[..., 0]
    counted = batch.get("loss_mask", jnp.ones_like(losses))
    return (losses * counted).sum() / jnp.maximum(counted.sum(), 1)


@jax.jit
def train_step(table: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(loss_of)(table, batch)
    return table - 50 * gradient, loss


def main() -> None:
    # A random walk has something to learn: four tokens can follow each one, a loss of ln 4 = 1.39.
    walk = np.random.default_rng(0).integers(1, 5, 1_000_000).cumsum() % VOCAB_SIZE
    rows = st.windows(st.open_corpus(walk.astype(np.uint16)), 128)

    mesh = Mesh(jax.devices(), ("data",))
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    table = jnp.zeros((VOCAB_SIZE, VOCAB_SIZE), device=NamedSharding(mesh, PartitionSpec()))
    batch_size = 8 * jax.local_device_count()
    print(f"Training on {jax.device_count()} device(s).")

    with st.Pipeline(rows, batch_size, repeat=True, output="jax", device=by_rows) as pipeline:
        for step, batch in enumerate(islice(pipeline, 101)):
            table, loss = train_step(table, batch)
            if step % 20 == 0:
                print(f"step {step:3}  loss {loss:.2f}")


if __name__ == "__main__":
    main()
