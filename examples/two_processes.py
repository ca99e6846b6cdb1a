"""Updates a KV cache whose heads are spread over two `jax.distributed` processes, over loopback.

Run it with no arguments. Each process stands for a host, with two CPU devices.
"""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import quiree
from quiree import ops

PROCESSES = 2


def serve(address: str, process: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, PROCESSES, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, by_heads = jax.make_mesh((jax.device_count(),), ("x",)), P(None, "x", None)

    def sharded(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, by_heads), lambda at: array[at])

    rows = np.random.default_rng(0).standard_normal((12, 8, 128), np.float32)
    expected = np.zeros((128, 8, 128), np.float32)
    new_kv, cache = sharded(rows), sharded(expected.copy())
    # Every host has the slices, so each validates them before any writes.
    slices, count = np.array([[57, 64], [0, 7], [7, 5]], np.int32), np.array([2], np.int32)
    cache = ops.kv_cache_update(new_kv, slices, cache, count, mesh=mesh, kv_cache_pspec=by_heads)

    expected[57:69] = rows
    for shard in cache.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])
    heads = [head for shard in cache.addressable_shards for head in range(8)[shard.index[1]]]
    print(f"process {process} updated heads {heads}")

    slices[0, 0] = 60  # This slice now crosses into the next page.
    try:
        ops.kv_cache_update(new_kv, slices, cache, count, mesh=mesh, kv_cache_pspec=by_heads)
    except quiree.ArgumentError as error:
        print(f"process {process} refused: {error}")
    jax.distributed.shutdown()


def main() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    direct = os.environ | {"no_grpc_proxy": "127.0.0.1"}
    processes = [
        subprocess.Popen([sys.executable, __file__, address, str(n)], env=direct) for n in range(PROCESSES)
    ]
    return int(any([process.wait() for process in processes]))  # noqa: C419  Waits for every one.


if __name__ == "__main__":
    sys.exit(serve(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main())
