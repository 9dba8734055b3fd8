"""Read and write an export: probes and tunings in one Parquet file. The shipped tunings are such a file."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from kogtune.db.file import in_memory, insert_rows
from kogtune.db.records import StoredProbe, StoreError, Tuning

MAX_ROWS, MAX_BYTES = 5000, 32 << 20  # MAX_BYTES limits both the file and its decompressed values
SHIPPED = Path(__file__).with_name("shipped.parquet")

# The columns that a file of format 1 must have. They are listed by hand, so that a new field in a record can't make
# older exports, and the shipped one, unreadable.
_FORMAT_1 = {
    "format": "INTEGER",
    "kind": "VARCHAR",  # "probe" or "tuning"; the columns of the other kind are NULL
    "measured_at": "TIMESTAMP",
    "driver": "VARCHAR",
    "architecture": "VARCHAR",
    "hardware": "VARCHAR",
    "model": "VARCHAR",
    "dtype": "VARCHAR",
    "context_range": "VARCHAR",
    "backend": "VARCHAR",
    "kernel": "VARCHAR",
    "lanes": "VARCHAR",
    "config": "VARCHAR",
    "context": "INTEGER",
    "tokens_per_s": "DOUBLE",
    "default_tokens_per_s": "DOUBLE",
    "model_name": "VARCHAR",
    "devices": "VARCHAR[]",
    "layers": "INTEGER",
    "result": "VARCHAR",
}
_COLUMNS = {1: _FORMAT_1, 2: _FORMAT_1 | {"max_batch": "INTEGER"}}  # for each format


@dataclass(frozen=True)
class Bundle:
    """The contents of an export."""

    probes: Sequence[StoredProbe]
    tunings: Sequence[Tuning]


def pack(bundle: Bundle) -> bytes:
    """Return the bytes of an export. The file is read back first, so one past an import's limits is refused here.

    It has the oldest format that can hold the rows, so that hosts with an older kogtune can read it if possible.
    """
    version = 2 if any(tuning.key.is_batched for tuning in bundle.tunings) else 1
    rows = [
        vars(probe) | {"kind": "probe", "measured_at": probe.recorded_at, "result": json.dumps(probe.result)}
        for probe in bundle.probes
    ] + [tuning.to_row() | {"kind": "tuning"} for tuning in bundle.tunings]
    with _as_store_error("make the export"), in_memory() as connection, TemporaryDirectory() as scratch:
        connection.execute(f"CREATE TABLE bundle ({', '.join(map(' '.join, _COLUMNS[version].items()))})")
        insert_rows(connection, "bundle", [row | {"format": version} for row in rows])
        draft = Path(scratch, "bundle.parquet")
        connection.execute("COPY bundle TO ? (FORMAT parquet, COMPRESSION zstd)", [str(draft)])
        _read_rows(draft)
        return draft.read_bytes()


def read(path: Path) -> Bundle:
    """Read an export, checking its size, columns and JSON. Values are not checked, and any may be None."""
    probes, tunings = [], []
    with _as_store_error(f"read {path}"):
        for row in _read_rows(path):
            if row["kind"] == "probe":
                probes.append(StoredProbe(row["hardware"], row["driver"], _json(row, "result"), row["measured_at"]))
            elif row["kind"] == "tuning":
                tunings.append(Tuning.from_row(row | {"config": _json(row, "config"), "origin": "import"}))
            else:
                raise ValueError(f"a row's kind is {row['kind']!r:.40}, not probe or tuning")
    return Bundle(probes, tunings)


@cache
def shipped_tunings() -> list[Tuning]:
    """Return the tunings that are installed with kogtune."""
    return [tuning.with_origin("shipped") for tuning in read(SHIPPED).tunings]


def _read_rows(path: Path) -> list[dict[str, Any]]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a plain file")
    with path.open("rb") as file, in_memory() as connection:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        connection.execute("SET memory_limit = '512MiB'; SET temp_directory = ''")
        try:
            table = connection.read_parquet(f"/proc/self/fd/{file.fileno()}")  # DuckDB would glob the real name
        except duckdb.InvalidInputException:
            raise ValueError("it is not Parquet, or it is cut short") from None
        found = dict(zip(table.columns, map(str, table.types), strict=True))
        columns = _COLUMNS[_format(table) if found.get("format") == "INTEGER" else 1]
        if wrong := next((name for name, kind in columns.items() if found.get(name) != kind), None):
            raise ValueError(f"it has no {columns[wrong]} column {wrong}, so `kogtune export` didn't write it")
        table = table.select(*columns).limit(MAX_ROWS + 1)
        [(count, *sizes)] = table.aggregate("count(*), coalesce(sum(strlen(COLUMNS(*)::VARCHAR)), 0)").fetchall()
        if count > MAX_ROWS or sum(sizes) > MAX_BYTES:
            raise ValueError(f"it holds more than {MAX_ROWS:,} rows or {MAX_BYTES >> 20} MiB")
        return [dict(zip(columns, row, strict=True)) for row in table.fetchall()]


def _format(table: duckdb.DuckDBPyRelation) -> int:
    """Return the format that every row names, or raise if there is no such format."""
    [(version,)] = table.select("format").limit(1).fetchall() or [(1,)]
    if version not in _COLUMNS or table.filter(f"format IS DISTINCT FROM {version}").limit(1).fetchall():
        raise ValueError(f"its format is not version {' or '.join(map(str, _COLUMNS))}, so it may need a newer kogtune")
    return int(version)


def _json(row: dict[str, Any], column: str) -> Any:
    try:
        return json.loads(row[column])
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"a {row['kind']}'s {column} is not JSON") from None


@contextmanager
def _as_store_error(action: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".!")
        raise StoreError(f"can't {action}: {cause}") from error
