"""The memory limit of the process."""

import pytest

from retrodict.numerics import resource_limits


@pytest.mark.parametrize(
    ("line", "root", "name"),
    [("0:", "", "memory.max"), ("4:memory", "memory", "memory.limit_in_bytes")],
)
def test_the_memory_limit_is_the_least_of_the_groups_around_the_process(
    tmp_path, monkeypatch, line, root, name
):
    (tmp_path / root / "batch/job/step").mkdir(parents=True)
    for group, limit in [("batch", 7000), ("batch/job", 5000), ("batch/job/step", "max")]:
        (tmp_path / root / group / name).write_text(f"{limit}\n")
    (tmp_path / "own").write_text(f"1:name=systemd:/other\n{line}:/batch/job/step\n")
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resource_limits, "PROCESS_CGROUP_FILE", tmp_path / "own")
    assert resource_limits.get_memory_limit() == 5000
