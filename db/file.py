"""Let many processes read and write one DuckDB file safely.

In DuckDB a writer locks out every reader, and both fail rather than wait. So the live file is never written: a writer
changes a copy (the draft) and renames it into place. Readers take no lock and always see a whole database.
"""

import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
from filelock import FileLock, Timeout

from kogtune.db import schema
from kogtune.db.records import StoreError

_LOCK_TIMEOUT_S = 60


@contextmanager
def reading(path: Path) -> Iterator[tuple[duckdb.DuckDBPyConnection, int]]:
    """Yield a read-only connection and the file's schema version."""
    with _as_store_error(path, "read"), _attached(path, "READ_ONLY") as connection:
        yield connection, schema.read_version(connection, path)


@contextmanager
def writing(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a connection whose changes are all durable once the block ends, and all lost if it raises."""
    with _as_store_error(path, "write"):
        path = path.resolve()  # replace a link's target, not the link
        _refuse_read_only(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = _beside(path, ".draft")
        with _write_lock(path):
            try:
                _discard(draft)  # a writer that was killed may have left one
                exists = path.exists()
                if exists:
                    _copy(path, draft)
                with _attached(draft, "STORAGE_VERSION 'v1.0.0'" if not exists else "READ_WRITE") as connection:
                    schema.migrate(connection, _verified_version(connection, path) if exists else 0)
                    yield connection
                    connection.execute("CHECKPOINT")
                _sync(draft)
                draft.replace(path)
                _sync(path.parent)
            finally:
                _discard(draft)


def in_memory() -> closing[duckdb.DuckDBPyConnection]:
    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    return closing(duckdb.connect(":memory:", config=settings))


def insert_rows(connection: duckdb.DuckDBPyConnection, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert rows, with NULL in the columns they lack. They go as one JSON text, as DuckDB binds values slowly."""
    columns = connection.table(table)
    structure = json.dumps([dict(zip(columns.columns, map(str, columns.types), strict=True))])
    statement = f"INSERT INTO {table} SELECT entry.* FROM (SELECT unnest(from_json(?, '{structure}')) AS entry)"
    connection.execute(statement, [json.dumps(rows, default=datetime.isoformat)])


def file_stamp(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file or folder does, or None if there is none."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def write_atomically(path: Path, content: bytes, durable: bool = False) -> None:
    """Replace a plain file. A reader sees the old content or the new, and a failure leaves the old."""
    draft = path.with_name(_draft_name(os.getpid(), threading.get_ident()))
    try:
        draft.write_bytes(content)
        with suppress(FileNotFoundError):
            _copy_access(path, draft)
        if durable:
            _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache  # one name per thread: pathlib interns names, so a new name for every write would leak memory
def _draft_name(_process: int, _thread: int) -> str:
    return f".{secrets.token_hex(8)}.draft"


@contextmanager
def _write_lock(path: Path) -> Iterator[None]:
    """Hold the write lock. The next writer waits for it while holding the turnstile, so no writer can starve it."""
    with ExitStack() as held:
        with FileLock(_beside(path, ".turnstile"), _LOCK_TIMEOUT_S):
            held.enter_context(FileLock(_beside(path, ".lock"), _LOCK_TIMEOUT_S))
        yield


def _copy(path: Path, draft: Path) -> None:
    if _beside(path, ".wal").exists():
        # Another process wrote in place and died. Apply its log now, or DuckDB would replay it onto the new file.
        with reading(path):
            pass
        with _attached(path, "READ_WRITE") as connection:
            connection.execute("CHECKPOINT")
    shutil.copyfile(path, draft)
    _copy_access(path, draft)


def _copy_access(path: Path, draft: Path) -> None:
    shutil.copymode(path, draft)
    status = path.stat()
    with suppress(PermissionError):  # only root may change a file's owner
        os.chown(draft, status.st_uid, status.st_gid)


def _verified_version(connection: duckdb.DuckDBPyConnection, path: Path) -> int:
    """Return the schema version, after reading every table: DuckDB detects damage only in the blocks it reads."""
    version = schema.read_version(connection, path)
    for table, since in schema.TABLES.items():
        if version >= since:
            connection.execute(f"SELECT max(hash(entry)) FROM {table} entry").fetchall()
    return version


def _refuse_read_only(path: Path) -> None:
    # The mode must be checked here, because renaming over a read-only file would succeed.
    for entry in (path, path.parent):
        if entry.exists() and not (os.access(entry, os.W_OK) and entry.stat().st_mode & 0o222):
            raise StoreError(f"{entry} is read-only; make it writable, or name another store with --db")


@contextmanager
def _attached(path: Path, options: str) -> Iterator[duckdb.DuckDBPyConnection]:
    # `duckdb.connect(path)` would return the replaced file for as long as this process has it open.
    with in_memory() as connection:
        literal = str(path.absolute()).replace("'", "''")  # ATTACH takes no parameters
        connection.execute(f"ATTACH '{literal}' AS store (TYPE duckdb, {options}); USE store")
        yield connection


@contextmanager
def _as_store_error(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise StoreError(f"another process has held the store {path} for {_LOCK_TIMEOUT_S} s; try again") from None
    except (duckdb.Error, OSError, UnicodeError, RuntimeError) as error:
        cause = str(error).splitlines()[0].rstrip(".!")
        raise StoreError(
            f"can't {verb} the store {path} ({cause}); repair or move it, or name another with --db"
        ) from error


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _discard(draft: Path) -> None:
    draft.unlink(missing_ok=True)
    _beside(draft, ".wal").unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
