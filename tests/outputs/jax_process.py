"""One of two JAX processes, with two CPU devices each. Prints what its pipelines deliver."""

import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import streamtok as st
from streamtok.outputs import sharding_ranks


def first_batch(device, **options):
    """Return the global shape, and each local device's place in it and tokens; or the error."""
    rows = st.windows(st.open_corpus(np.arange(1025, dtype=np.uint16)), 8)
    try:
        with st.Pipeline(rows, 4, output="jax", device=device, **options) as pipeline:
            inputs = next(iter(pipeline))["inputs"]
    except ValueError as error:
        return {"error": str(error)}
    pieces = [
        ([axis.start or 0 for axis in shard.index], shard.data.tolist())
        for shard in inputs.addressable_shards
    ]
    return {"shape": inputs.shape, "pieces": pieces}


def rank_check(device, rank, world_size):
    try:
        sharding_ranks("jax", device, (rank, world_size), has_short_batches=False)
    except ValueError as error:
        return {"error": str(error)}
    return {}


def main(address, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", None)  # Nothing is exchanged.
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=60,
    )
    devices = np.reshape(jax.devices(), (2, 2))

    def sharded(*spec, devices=devices):
        return NamedSharding(Mesh(devices, ("hosts", "local")), PartitionSpec(*spec))

    ranks = {"rank": process, "world_size": 2}
    results = {
        "rows": first_batch(sharded(("hosts", "local"))),
        "interleaved rows": first_batch(sharded(("local", "hosts"))),
        "reversed hosts": first_batch(sharded("hosts", devices=devices[::-1])),
        "rows and local columns": first_batch(sharded("hosts", "local")),
        "replicas": first_batch(sharded("local")),
        "columns": first_batch(sharded("local", "hosts")),
        "no sharding": first_batch(None),
        "local sharding": first_batch(sharded("local", devices=devices[process : process + 1])),
        "given ranks": first_batch(None, **ranks),
        "contradicted ranks": first_batch(sharded(None, "hosts"), **ranks),
        "wrong rank": rank_check(sharded("hosts"), 1 - process, 2),
        "right rank": rank_check(sharded("hosts"), process, 2),
        "no rows": first_batch(sharded("hosts"), stages=[lambda b: b | {"n": np.array(1)}]),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
