"""An allocation that stops glibc from mapping each short-lived array of a few megabytes.

Repeated mapping costs three times the arithmetic on a slab. No allocator setting is changed.
"""

import numpy as np

MAX_HEAP_BLOCK_BYTES = 30 * 2**20  # glibc maps any block of over 32 MiB


def raise_mmap_threshold() -> None:
    """Allocate and free one large block, after which glibc raises its own thresholds.

    This has no effect if the environment fixes a threshold, as it does on a Dask worker.
    """
    np.empty(MAX_HEAP_BLOCK_BYTES, np.uint8)
