"""Collective operations among the processes of one solve, on arrays that JAX shards over them.

Every process must call the same operations in the same order.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from retrodict.numerics.arrays import Array, Floats

LOOPBACK_HOST = "127.0.0.1"
AXIS_NAME = "process"
MESSAGE_LENGTH = 128  # a gathered array is padded to a multiple of this, so that few are compiled


class Communicator:
    """The collectives of a single process, which are trivial."""

    rank, process_count = 0, 1

    def gather_values(self, values: Array) -> Floats:
        """Return the small array `values` of every process, shape (processes, *values.shape)."""
        return np.asarray(values)[None]

    def shift_values(self, values: Array, offset: int) -> Floats:
        """Return the `values` of the process `rank` − `offset`; zeros if there is none."""
        return np.zeros_like(values)

    def shard_vector(self, local_vector: Array) -> Array:
        """Return the JAX vector whose equally long shards are each process's `local_vector`."""
        return local_vector

    def get_shard(self, vector: Array) -> Array:
        """Return this process's rows of the sharded `vector`."""
        return vector


class DistributedCommunicator(Communicator):
    """The collectives of the processes of `jax.distributed`, each with one host device."""

    def __init__(self) -> None:
        devices = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        self.rank, self.process_count = jax.process_index("cpu"), len(devices)
        self._device = devices[self.rank]
        self._mesh = Mesh(np.array([devices[rank] for rank in sorted(devices)]), (AXIS_NAME,))
        self._sharding = NamedSharding(self._mesh, PartitionSpec(AXIS_NAME))
        self._reshard = jax.jit(lambda vector: vector, out_shardings=self._sharding)
        self._gather = self._compile_collective(jax.lax.all_gather, tiled=True)
        self._shifts = {
            offset: self._compile_collective(
                jax.lax.ppermute, perm=[(r, r + offset) for r in devices if r + offset in devices]
            )
            for offset in (-1, 1)
        }

    def _compile_collective(self, collective: Any, **options: Any) -> Any:
        """Return `collective`, with `options`, as a compiled function of a sharded vector."""
        function, spec = partial(collective, axis_name=AXIS_NAME, **options), self._sharding.spec
        return jax.jit(jax.shard_map(function, mesh=self._mesh, in_specs=spec, out_specs=spec))

    def _run_collective(self, collective: Any, values: Floats) -> Floats:
        """Return this process's shard of the compiled `collective` of the flat `values`."""
        return np.asarray(collective(self.shard_vector(values)).addressable_data(0))

    def gather_values(self, values: Array) -> Floats:
        array = np.asarray(values, float)
        message = np.zeros(array.size + -array.size % MESSAGE_LENGTH)
        message[: array.size] = array.ravel()
        messages = self._run_collective(self._gather, message).reshape(self.process_count, -1)
        return messages[:, : array.size].reshape(self.process_count, *array.shape)

    def shift_values(self, values: Array, offset: int) -> Floats:
        return self._run_collective(self._shifts[offset], np.ravel(values)).reshape(values.shape)

    def shard_vector(self, local_vector: Array) -> Array:
        return jax.make_array_from_single_device_arrays(
            (self.process_count * len(local_vector),),
            self._sharding,
            [jax.device_put(local_vector, self._device)],
        )

    def get_shard(self, vector: Array) -> Array:
        return self._reshard(vector).addressable_data(0)


def connect_processes(port: int, rank: int, process_count: int) -> DistributedCommunicator:
    """Join `jax.distributed` at the loopback `port`, and return the communicator.

    This must precede any other use of JAX in the process. All sockets listen on loopback only.
    """
    # JAX has no option for the address of Gloo, which by default is that of the host name.
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    address = f"{LOOPBACK_HOST}:{port}"
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.distributed.initialize(
        address,
        process_count,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    client: Any = distributed.global_state.client
    collectives = _jax.make_gloo_tcp_collectives(client, hostname=LOOPBACK_HOST)
    xla_bridge.register_backend_factory(
        "cpu", partial(xla_bridge.make_cpu_client, collectives), priority=0, fail_quietly=False
    )
    return DistributedCommunicator()
