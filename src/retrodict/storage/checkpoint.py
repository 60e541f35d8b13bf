"""The checkpoint: a store of a run's expensive results, from which the same call resumes.

A run is a deterministic function of its seed. Resuming repeats it from the start and finds each
finished result here under the hash of its inputs, so no sampler's state has a stored format.
"""

import errno
import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from retrodict.errors import InputError, StorageError
from retrodict.numerics.arrays import Array, Floats
from retrodict.storage.files import require_format, require_writable
from retrodict.system.lock import DirectoryLock, is_file_locked

FILE_NAME = "checkpoint.sqlite"
FORMAT_VERSION = 2
COMMIT_INTERVAL_SECONDS = 1.0
MAX_STORED_PARAMETERS = 2**14  # a longer point is identified by its key alone
# The tables that version 2 adds. A version-1 file gets them when it is first written to.
VERSION_2_TABLES = (
    "CREATE TABLE IF NOT EXISTS solves (key BLOB PRIMARY KEY, solve_count INTEGER,"
    " output_count INTEGER, output_stride INTEGER, parameters BLOB)",
    "CREATE TABLE IF NOT EXISTS probes (key BLOB PRIMARY KEY, kind TEXT, solve_count INTEGER,"
    " parameters BLOB, outputs BLOB)",
)


class SolveInputs(NamedTuple):
    """The parameters of the solves in one record, and where the outputs lie in their rows."""

    parameters: Floats  # (solve_count, dimension)
    output_count: int
    output_stride: int  # above 1 if each output is followed by its derivatives

    def select_outputs(self, rows: Floats) -> Floats:
        """Return the outputs among `rows`, shape (solve_count, output_count)."""
        rows = rows.reshape(len(self.parameters), -1)
        return rows[:, : self.output_count * self.output_stride : self.output_stride]


class StoredSolve(NamedTuple):
    """One solve in a checkpoint."""

    parameters: Floats  # flat, in the user's units and the order of the prior
    outputs: Floats  # flat; NaN if the solve failed
    forecasts: dict[str, Floats]  # those that the model returned in the same solve


def _encode_array(array: Array) -> bytes:
    """Return `array` as little-endian doubles."""
    return np.asarray(array, "<f8").tobytes()


def _decode_array(content: bytes) -> Floats:
    """Return the flat array of little-endian doubles in `content`."""
    return np.frombuffer(content, "<f8").copy()


def _decode_record(header: str, content: bytes) -> tuple[list[Array], Any]:
    """Return the arrays in `content`, and the metadata in the JSON `header`."""
    shapes, metadata = json.loads(header)
    flat_arrays = np.split(
        _decode_array(content), np.cumsum([prod(shape) for shape in shapes])[:-1]
    )
    return [
        array.reshape(shape) for array, shape in zip(flat_arrays, shapes, strict=True)
    ], metadata


def compute_digest(label: str, *arrays: Array) -> bytes:
    """Return a 16-byte key for the result that `label` computes from `arrays`."""
    key = hashlib.blake2b(label.encode(), digest_size=16)
    for array in arrays:
        key.update(np.asarray(array, dtype=float).tobytes())
    return key.digest()


def _connect_database(path: Path) -> sqlite3.Connection:
    """Return a connection that uses SQLite's locks if they work, as earlier releases expect."""
    # SQLite would report a file system without locks as a busy database, or as an I/O error.
    is_lockless = is_file_locked(path) is None
    target = f"{path.absolute().as_uri()}?vfs=unix-none" if is_lockless else path.absolute()
    # JAX calls a black box from its own threads, though never from two at once.
    return sqlite3.connect(target, timeout=0, check_same_thread=False, uri=is_lockless)


class CheckpointStore:
    """A key-value store of results in `directory`. If that is None, no result is stored."""

    def __init__(self, directory: Path | None = None) -> None:
        self._database: sqlite3.Connection | None = None
        self._commit_time = time.monotonic()
        self.directory = directory
        self.is_reuse_enabled = True  # whether `get_record` returns stored results
        self.unsaved_metadata: dict[str, Any] = {}  # if there is no directory
        self.namespace = ""  # separates the results of an edited model from the original's
        self.is_optional = False  # whether a failure to store a result is ignored
        self._version, self.began_as_version_1 = FORMAT_VERSION, False
        if directory is None:
            return
        require_writable(directory)
        self._path = directory / FILE_NAME
        if self._path.exists() and not os.access(self._path, os.W_OK):
            raise StorageError(f"The checkpoint {self._path} is read-only.", errno.EACCES)
        with ExitStack() as resources, self._convert_sqlite_errors():
            self._lock = DirectoryLock(self._path)
            resources.callback(self._lock.release)
            self._database = database = resources.enter_context(
                closing(_connect_database(self._path))
            )
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json TEXT);"
                "CREATE TABLE IF NOT EXISTS results"
                " (key BLOB PRIMARY KEY, json TEXT, data BLOB);"
                "COMMIT;"
            )
            self._version = self.set_default_metadata("format_version", FORMAT_VERSION)
            require_format(self._path, self._version, FORMAT_VERSION)
            self.began_as_version_1 = self._version == 1 or bool(
                self.set_default_metadata("upgraded_from")
            )
            for statement in VERSION_2_TABLES if self._version > 1 else ():
                database.execute(statement)
            self._resources = resources.pop_all()

    @contextmanager
    def _convert_sqlite_errors(self) -> Iterator[None]:
        """Convert an SQLite error to `InputError` if the database is busy, else `StorageError`."""
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
                raise InputError(f"Another run is using {self.directory}.") from None
            is_disk_full = getattr(error, "sqlite_errorname", "").startswith(
                ("SQLITE_FULL", "SQLITE_IOERR")
            )
            advice = (
                " Free some space if the disk is full; the same call then resumes." * is_disk_full
            )
            message = f"Cannot use the checkpoint {self._path}: {error}.{advice}"
            raise StorageError(message, errno.ENOSPC if is_disk_full else None) from error

    @contextmanager
    def _guard_write(self) -> Iterator[None]:
        """Verify the lease before a write, and suppress its `StorageError` if `is_optional`."""
        self._lock.verify_ownership()
        try:
            with self._convert_sqlite_errors():
                yield
        except StorageError:
            if not self.is_optional:
                raise

    def _execute_write(self, statement: str, values: Sequence[Any]) -> int:
        """Return the number of rows written, after upgrading a version-1 file in place."""
        assert self._database is not None
        with self._guard_write():
            if self._version == 1:
                notes = [("format_version", "2"), ("upgraded_from", "1")]
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", notes)
                    for definition in VERSION_2_TABLES:
                        self._database.execute(definition)
                self._version = FORMAT_VERSION
            return self._database.execute(statement, values).rowcount
        return 0

    def _query_rows(self, statement: str, *values: Any) -> Iterator[Any]:
        """Yield the rows of a query of the version-2 tables, if the file has them."""
        if self._database is not None and self._version > 1:
            with self._convert_sqlite_errors():
                yield from self._database.execute(statement, values)

    def _qualify_key(self, key: bytes) -> bytes:
        """Return `key` combined with any `namespace`."""
        return compute_digest(self.namespace + key.hex()) if self.namespace else key

    @property
    def has_version_1_result(self) -> bool:
        """Whether any result beside the checkpoint dates from its version 1."""
        return self.began_as_version_1 and not self.set_default_metadata("result_replaced")

    def set_default_metadata(self, name: str, value: Any = None) -> Any:
        """Return the value stored under `name`. If there is none, store `value` unless None."""
        if self._database is None:
            if value is not None:
                self.unsaved_metadata.setdefault(name, value)
            return value
        with self._convert_sqlite_errors():
            row = self._database.execute("SELECT json FROM notes WHERE name = ?", [name]).fetchone()
            if row is None and value is not None:
                self._lock.verify_ownership()
                self._database.execute("INSERT INTO notes VALUES (?, ?)", [name, json.dumps(value)])
                self._database.commit()
        return value if row is None else json.loads(row[0])

    @property
    def is_empty(self) -> bool:
        """Whether no result or probe is stored."""
        with self._convert_sqlite_errors():
            if (
                self._database
                and self._database.execute("SELECT 1 FROM results LIMIT 1").fetchone()
            ):
                return False
        return not list(self._query_rows("SELECT 1 FROM probes LIMIT 1"))

    def claim_run(self, fingerprints: dict[str, Any]) -> dict[str, Any]:
        """Return the stored run's fingerprints. An empty store first adopts `fingerprints`."""
        if self._database is not None and self.is_empty:
            with self._convert_sqlite_errors():
                self._database.execute("DELETE FROM notes WHERE name = 'run'")
        return self.set_default_metadata("run", fingerprints)

    def get_record(self, key: bytes) -> tuple[list[Array], Any] | None:
        """Return the arrays and metadata under `key`; None if absent or reuse is disabled."""
        if self._database is None or not self.is_reuse_enabled:
            return None
        with self._convert_sqlite_errors():
            query = "SELECT json, data FROM results WHERE key = ?"
            row = self._database.execute(query, [self._qualify_key(key)]).fetchone()
        return None if row is None else _decode_record(*row)

    def put_record(
        self,
        key: bytes,
        arrays: Sequence[Array],
        metadata: Any = None,
        should_commit: bool = False,
        inputs: SolveInputs | None = None,
    ) -> None:
        """Store float `arrays` and JSON `metadata`, and commit if `should_commit` or if due.

        If the first array holds rows of solves, `inputs` gives their parameters.
        """
        if self._database is None:
            return
        header = json.dumps([[np.shape(array) for array in arrays], metadata])
        values = self._qualify_key(key), header, b"".join(map(_encode_array, arrays))
        self._execute_write("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", values)
        if inputs is not None:
            self.record_inputs(key, inputs)
        if should_commit or time.monotonic() > self._commit_time + COMMIT_INTERVAL_SECONDS:
            self.commit()

    def record_inputs(self, key: bytes, inputs: SolveInputs) -> bool:
        """Store the parameters of the record under `key`. Return whether it lacked them."""
        x, output_count, output_stride = inputs
        if x.shape[1] > MAX_STORED_PARAMETERS and not self.began_as_version_1:
            return False
        values = self._qualify_key(key), len(x), output_count, output_stride, _encode_array(x)
        return (
            self._execute_write("INSERT OR IGNORE INTO solves VALUES (?, ?, ?, ?, ?)", values) > 0
        )

    def list_solves(self) -> Iterator[StoredSolve]:
        """Yield every solve that is stored with its parameters, in the order of storage.

        A point that a run solved twice may appear twice. A version-1 solve appears once a run has
        asked for it, since that version has only the hash of its parameters.
        """
        for header, content, solve_count, *output_layout, parameters in self._query_rows(
            "SELECT json, data, solve_count, output_count, output_stride, parameters"
            " FROM solves JOIN results USING (key) ORDER BY solves.rowid"
        ):
            (rows, *values), metadata = _decode_record(header, content)
            inputs = SolveInputs(_decode_array(parameters).reshape(solve_count, -1), *output_layout)
            forecasts = dict(zip(metadata["extras"], values, strict=True)) if values else {}
            for x, outputs in zip(inputs.parameters, inputs.select_outputs(rows), strict=True):
                yield StoredSolve(x, outputs, forecasts)

    def record_probe(
        self, key: bytes, kind: str, x: Floats, outputs: Floats, solve_count: int
    ) -> None:
        """Store a candidate for a probe, sampled when the run had `solve_count` of its `kind`."""
        values = key, kind, solve_count, _encode_array(x), _encode_array(outputs)
        self._execute_write("INSERT OR REPLACE INTO probes VALUES (?, ?, ?, ?, ?)", values)

    def list_probes(self, kind: str) -> Iterator[tuple[bytes, Floats, int]]:
        """Yield the key, parameters and `solve_count` of each stored candidate of one `kind`."""
        query = "SELECT key, parameters, solve_count FROM probes WHERE kind = ? ORDER BY rowid"
        for key, parameters, solve_count in self._query_rows(query, kind):
            yield key, _decode_array(parameters), solve_count

    def read_probe(self, key: bytes) -> list[Floats]:
        """Return the parameters and the outputs of the candidate under `key`."""
        (row,) = self._query_rows("SELECT parameters, outputs FROM probes WHERE key = ?", key)
        return [_decode_array(content) for content in row]

    def commit(self) -> None:
        """Write all pending records to the disk."""
        if self._database is not None:
            with self._guard_write():
                self._database.commit()
            self._commit_time = time.monotonic()

    def get_or_compute(self, key: bytes, compute: Callable[[], Sequence[Array]]) -> list[Array]:
        """Return the float arrays under `key`, calling `compute` to store them if absent."""
        if record := self.get_record(key):
            return record[0]
        arrays = [np.asarray(array, dtype=float) for array in compute()]
        self.put_record(key, arrays)
        return arrays

    def __enter__(self) -> "CheckpointStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.is_optional = True  # a failed commit must not replace the block's result or error
        self.close()

    def close(self) -> None:
        """Commit, close the database and release the lease."""
        if self._database is not None:
            database, self._database = self._database, None
            with self._resources, self._guard_write():
                database.commit()
