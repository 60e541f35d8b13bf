"""Staging of whole directories, whose copies are restored between runs instead of rebuilt."""

import hashlib
import os
import shutil
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from retrodict.errors import InputError, Interrupted
from retrodict.models.external.staging import (
    MAX_HASHED_BYTES,
    Staging,
    Stamp,
    create_run_directory,
    interrupt_on_os_error,
    read_stamp,
)
from retrodict.system.children import toggle_guarded_directory
from retrodict.system.guard import remove_directory

MAX_STAGED_PATHS = 100_000
# Files that other programs rewrite while a model is in use, and that no model reads.
VOLATILE_PATTERNS = ("*.ipynb", ".DS_Store", ".*.sw?", "~$*", ".~lock.*", "checkpoint.sqlite*")
UNSTAGED_DIRECTORY_PREFIXES = (".", "retrodict-")  # hidden directories, and those of runs
UNSTAGED_DIRECTORY_MARKERS = ("pyvenv.cfg", "conda-meta", "posterior.nc")


class _Workspace:
    """A run's `directory`, which is removed with this object or when the process ends.

    `stamps` has the size and modification time of each copy in it, by relative path.
    """

    def __init__(self) -> None:
        self.directory, self.pid = create_run_directory(), os.getpid()
        self.stamps: dict[str, Stamp] = {}
        toggle_guarded_directory(self.directory)
        self.remove_directory = weakref.finalize(self, _remove_workspace, self.directory, self.pid)


def _remove_workspace(directory: Path, owner_pid: int) -> None:
    """Remove `directory`, unless this process is a fork of its owner."""
    if os.getpid() == owner_pid:
        remove_directory(directory)
        toggle_guarded_directory(directory)


class ReusedStaging(Staging):
    """Copies of the trees `files` in `root`, without the `omitted` paths in any letter case.

    A process keeps its directory. Before each run it deletes what the last one created, and copies
    again what that modified. `results` is never entered.
    """

    def __init__(
        self, root: Path, files: Sequence[str], omitted: Collection[Path], results: Path
    ) -> None:
        self._omitted = {str(root / path).lower() for path in omitted}
        self._path_count = 0
        super().__init__(root, files, {}, outputs=omitted, programs=[], results=results)
        directories = {path for path in self.copies if (root / path).is_dir()}
        self._files = [str(path) for path in self.copies if path not in directories]
        directories |= {parent for path in [*self.copies, *omitted] for parent in path.parents}
        self._directories = {str(path) for path in directories - {Path()}}
        self._hashes = dict(self.file_hashes)
        self._idle_workspaces: list[_Workspace] = []

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without this process's directories."""
        return vars(self) | {"_idle_workspaces": []}

    def _is_skipped(self, path: Path) -> bool:
        self._path_count += 1
        if self._path_count > MAX_STAGED_PATHS:
            raise InputError(
                f"{self.root} holds over {MAX_STAGED_PATHS:,} files, which each worker would copy. "
                "Move the model to a directory of its own."
            )
        if str(path).lower() in self._omitted or super()._is_skipped(path):
            return True
        if path.is_dir():
            markers = (path / name for name in UNSTAGED_DIRECTORY_MARKERS)
            return path.name.startswith(UNSTAGED_DIRECTORY_PREFIXES) or any(
                map(os.path.exists, markers)
            )
        return not path.is_file() or any(fnmatch(path.name, item) for item in VOLATILE_PATTERNS)

    @contextmanager
    def open_directory(self) -> Iterator[Path]:
        """Yield a directory that holds exactly the copies, for one run."""
        workspace = self._acquire_workspace()
        with interrupt_on_os_error():
            self._copy_missing_files(workspace)
        try:
            yield workspace.directory
        finally:
            self._idle_workspaces.append(workspace)

    def _acquire_workspace(self) -> _Workspace:
        """Return an idle workspace with only its unmodified copies, or else an empty one."""
        with suppress(IndexError):  # none is idle, since each thread needs its own
            workspace = self._idle_workspaces.pop()
            with suppress(OSError):  # a failed run has been moved, or a file cannot be deleted
                if workspace.pid == os.getpid():
                    workspace.stamps = dict(self._delete_modified_files(workspace, ""))
                    return workspace
            workspace.remove_directory()
        return _Workspace()

    def _delete_modified_files(
        self, workspace: _Workspace, prefix: str
    ) -> Iterator[tuple[str, Stamp]]:
        """Delete all but the unmodified copies below `prefix`, and yield their paths and stamps."""
        with os.scandir(workspace.directory / prefix) as iterator:
            entries = list(iterator)
        for entry in entries:
            name = prefix + entry.name
            if not entry.is_dir(follow_symlinks=False):
                stat = entry.stat(follow_symlinks=False)
                if (stamp := (stat.st_size, stat.st_mtime_ns)) == workspace.stamps.get(name):
                    yield name, stamp
                else:
                    os.unlink(entry)
            elif name in self._directories:
                yield from self._delete_modified_files(workspace, name + os.sep)
            else:
                shutil.rmtree(entry)

    def _copy_missing_files(self, workspace: _Workspace) -> None:
        """Create the directories and the copies that `workspace` lacks."""
        for name in self._directories:
            os.makedirs(workspace.directory / name, exist_ok=True)
        earlier_time = time.time() - 4  # so that any rewriting shows, even on a coarse clock
        for name in [name for name in self._files if name not in workspace.stamps]:
            self._copy_file(name, target := workspace.directory / name)
            os.utime(target, (earlier_time, earlier_time))
            workspace.stamps[name] = read_stamp(target)

    def _copy_file(self, name: str, target: Path) -> None:
        """Write the content that the file `name` had when it was listed to `target`.

        That is still possible for a log that has only grown. Any other change raises `Interrupted`.
        """
        source = self.root / name
        if (stamp := self._stamps[source]) == read_stamp(source):
            shutil.copyfile(source, target)
        else:
            content = None
            with suppress(OSError), source.open("rb") as file:
                content = file.read(min(stamp[0] if stamp else 0, MAX_HASHED_BYTES))
            if content is None or hashlib.sha256(content).hexdigest() != self._hashes[name]:
                raise Interrupted(f"{source} was changed while the model was in use")
            target.write_bytes(content)
        target.chmod(source.stat().st_mode | 0o600)
