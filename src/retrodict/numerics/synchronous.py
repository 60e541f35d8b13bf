"""Compiled functions that run on the CPU in the calling thread, for loops that Python drives.

By default JAX passes each call to another thread, and XLA spreads its operations over more. For a
few hundred cells that takes five times as long as the arithmetic. So these functions run on a
synchronous client of their own, as one kernel. Either falls back on the default if the installed
jaxlib lacks it, with the same results.
"""

import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import serialize_executable
from jax.experimental.xla_metadata import set_xla_metadata

from retrodict.numerics.arrays import Array, Floats

# With these, XLA expands scatters into loops, calls no library for reductions, and splits no loop
# over threads. A higher optimisation level compiles for longer, and gives no faster code.
KERNEL_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# The operations that may need XLA's runtime, and so cannot be inside a kernel.
RUNTIME_OPERATIONS = re.compile(
    r"hlo\.(custom_call|sort|top_k|fft|dot|convolution|cholesky|triangular_solve|rng)"
)


@cache
def _get_sharding() -> Any:
    """Return the sharding on a synchronous CPU client, or None if jaxlib cannot create one."""
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False)
    except (ImportError, TypeError):
        return None
    return jax.sharding.SingleDeviceSharding(client.local_devices()[0])


@cache
def _get_host_key() -> tuple[Any, ...]:
    """Return a key that is equal only in processes that can load each other's executables."""
    return platform.node(), psutil.boot_time(), jax.__file__, jax.__version__


Shapes = tuple[tuple[int, ...], ...]
ExportedCode = dict[tuple[Any, Shapes], tuple[Any, Any, Any]]  # by the host's key and the shapes


def _get_shapes(arrays: tuple[Floats, ...]) -> Shapes:
    """Return the shape of each of `arrays`."""
    return tuple([array.shape for array in arrays])


class SynchronousFunction:
    """`function` of float64 NumPy arrays, compiled once for each set of shapes.

    `code` is from `export_code` of the same function, perhaps in another process. On the same host
    it replaces compilation.
    """

    def __init__(self, function: Callable[..., Array], code: ExportedCode | None = None) -> None:
        self._function, self._code = jax.jit(function), dict(code or {})
        self._executables: dict[Shapes, Any] = {}
        self._kernel_shapes: set[Shapes] = set()  # whose code calls nothing in this process

    def export_code(self) -> ExportedCode:
        """Return the picklable executables, without any that JAX cannot serialise."""
        for shapes, executable in list(self._executables.items()):
            key = _get_host_key(), shapes
            if key not in self._code and shapes in self._kernel_shapes:
                with suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
                    self._code[key] = serialize_executable.serialize(executable)
        return self._code

    def _load_executable(self, *arrays: Floats) -> Any:
        """Return the exported executable for `arrays`, or None if there is none that runs."""
        code = self._code.get((_get_host_key(), _get_shapes(arrays)))
        if code and (sharding := _get_sharding()):
            (device,) = sharding.device_set
            with suppress(ValueError, jax.errors.JaxRuntimeError):
                executable = serialize_executable.deserialize_and_load(
                    *code, device.client, [device]
                )
                # One that came from JAX's persistent cache is exported without its machine code.
                np.asarray(executable(*arrays))
                return executable
        return None

    def _compile_executable(self, *arrays: Floats) -> Any:
        """Return the executable for the shapes of `arrays`."""

        def call_as_kernel(*arrays: Array) -> Array:
            """Return the result, marked as XLA marks the small loops that it makes one kernel."""
            result = self._function(*arrays)
            return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

        if (sharding := _get_sharding()) is not None:
            lowered = jax.jit(call_as_kernel, out_shardings=sharding).lower(*arrays)
            text = lowered.compiler_ir().operation.get_asm(large_elements_limit=0)  # type: ignore[union-attr]
            if not RUNTIME_OPERATIONS.search(text):
                with suppress(jax.errors.JaxRuntimeError):
                    executable = lowered.compile(KERNEL_OPTIONS)  # type: ignore[arg-type]
                    self._kernel_shapes.add(_get_shapes(arrays))
                    return executable
        return jax.jit(self._function, out_shardings=sharding).lower(*arrays).compile()

    def __call__(self, *arrays: Floats) -> Floats:
        """Return the read-only result. Call this inside `use_double_precision`."""
        shapes = _get_shapes(arrays)
        if (executable := self._executables.get(shapes)) is None:
            executable = self._load_executable(*arrays) or self._compile_executable(*arrays)
            self._executables[shapes] = executable
        return np.asarray(executable(*arrays))
