"""A set of files is replaced atomically."""

import errno
import os

import pytest
from file_spies import intercept_renames, read_files

import retrodict as rd
from retrodict.storage import fileset

OLD_NAMES, NEW_NAMES = ["first", "table", "obsolete", "last"], ["first", "table", "extra", "last"]


def write_generation(directory, names, text):
    writers = dict.fromkeys(names, lambda path: path.write_text(text))
    fileset.replace_files(directory, writers, OLD_NAMES)


def test_a_kill_between_any_two_renames_leaves_one_generation(tmp_path, monkeypatch):
    write_generation(tmp_path, OLD_NAMES, "old")
    states = []
    intercept_renames(monkeypatch, lambda *_: states.append(read_files(tmp_path)))
    write_generation(tmp_path, NEW_NAMES, "new")
    assert {state["first"] for state in states} == {b"old", b"new"}
    for state in states:
        assert len(set(state.values())) == 1
        assert "last" not in state or len(state) == 4
    assert sorted(os.listdir(tmp_path)) == sorted(NEW_NAMES)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), PermissionError(errno.EACCES, "Denied")])
@pytest.mark.parametrize("rename_index", range(11))
def test_an_error_at_any_rename_leaves_a_complete_set(tmp_path, monkeypatch, error, rename_index):
    write_generation(tmp_path, OLD_NAMES, "old")
    indices = iter(range(100))

    def raise_error_once(*_):
        if next(indices) == rename_index:
            raise error

    monkeypatch.setattr("retrodict.storage.files.RENAME_DELAYS_SECONDS", ())
    intercept_renames(monkeypatch, raise_error_once)
    with pytest.raises((KeyboardInterrupt, rd.StorageError)):
        write_generation(tmp_path, NEW_NAMES, "new")
    assert read_files(tmp_path) in [
        dict.fromkeys(OLD_NAMES, b"old"),
        dict.fromkeys(NEW_NAMES, b"new"),
    ]


def test_a_directory_with_a_files_name_is_kept(tmp_path):
    (tmp_path / "table" / "notes").mkdir(parents=True)
    with pytest.raises(rd.StorageError, match="table: Is a directory"):
        write_generation(tmp_path, NEW_NAMES, "new")
    assert (tmp_path / "table" / "notes").exists()
