"""The hardware that a solve runs on, as `rd.Krylov` names it."""

import re
from typing import Any

from retrodict.errors import InputError

MAX_PROCESSES = 256
DEVICE_PATTERN = re.compile(r"auto|(cpu|gpu)(:[0-9]{1,4})?")


def validate_device_name(name: object) -> None:
    """Raise `InputError` unless `name` is a valid `device` of `rd.Krylov`."""
    if not (isinstance(name, str) and DEVICE_PATTERN.fullmatch(name)):
        raise InputError(
            f"device must be 'auto', 'cpu', 'gpu' or a JAX device such as 'gpu:1', not "
            f"{name!r:.80}."
        )


def list_devices(platform: str) -> list[Any]:
    """Return the JAX devices of this process on `platform`, which is "cpu" or "gpu"."""
    import jax

    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def find_device(name: str, rank: int = 0) -> Any:
    """Return the JAX device of process `rank` for the `device` called `name`; None for NumPy.

    Successive processes take successive devices, cyclically.
    """
    if name == "cpu":
        return None
    platform, _, index_text = name.partition(":")
    devices, index = list_devices(platform), int(index_text or 0)
    if index >= len(devices):
        raise InputError(
            f"device is {name!r}, but JAX has {len(devices)} {platform.upper()} devices here."
            + " Install JAX with CUDA support, and check JAX_PLATFORMS." * (not devices)
        )
    return devices[(index + rank) % len(devices)]
