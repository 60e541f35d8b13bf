"""The allocator settings of local worker processes."""

from retrodict.evaluation.executors.processes import _build_environment
from retrodict.numerics.heap import MAX_HEAP_BLOCK_BYTES


def test_malloc_thresholds_are_set_only_to_override_an_inherited_one(monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    assert not [name for name in _build_environment() if name.startswith("MALLOC")]
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    environment = _build_environment()
    assert int(environment["MALLOC_MMAP_THRESHOLD_"]) == MAX_HEAP_BLOCK_BYTES
    assert int(environment["MALLOC_TRIM_THRESHOLD_"]) > MAX_HEAP_BLOCK_BYTES
