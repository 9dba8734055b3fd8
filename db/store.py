"""Read and append probes, trials and tunings. Nothing is ever deleted."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, astuple, fields
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection
from platformdirs import user_data_path

from kogtune.db.file import file_stamp, insert_rows, reading, writing
from kogtune.db.records import Dated, Key, StoredProbe, StoreError, Trial, Tuning, utc_now
from kogtune.db.schema import CURRENT, TABLES, VERSION

_KEY_COLUMNS = [field.name for field in fields(Key)]
_KEY = ", ".join(_KEY_COLUMNS)
_TUNING_COLUMNS = [field.name for field in fields(Tuning)[1:]]
_LATEST = f"QUALIFY row_number() OVER (PARTITION BY {_KEY} ORDER BY id DESC) = 1"


class Store:
    """The DuckDB file of probes, trials and tunings. A missing file reads as empty, and the first write creates it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        default = os.environ.get("KOGTUNE_DB") or user_data_path("kogtune") / "kogtune.duckdb"
        self.path = Path(os.path.expanduser(path or default))
        self._draft: DuckDBPyConnection | None = None

    @cached_property
    def folder(self) -> Path:
        """Return the folder beside the store that holds device locks, usage reports and the daemon's status."""
        return Path(f"{os.path.realpath(self.path)}.d")

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def stamp(self) -> tuple[int, ...] | None:
        """Return a value that changes with every write, or None if there is no file."""
        return file_stamp(self.path)

    @contextmanager
    def transaction(self) -> Iterator[DuckDBPyConnection]:
        """Lock out other writers, and keep or lose all of this object's writes in the block together. It can nest."""
        outer = self._draft
        with nullcontext(outer) if outer else writing(self.path) as draft:
            self._draft = draft
            try:
                yield draft
            finally:
                self._draft = outer

    def check_writable(self) -> None:
        """Raise StoreError if the store can't be written, so that a command fails before its long work."""
        with self.transaction():
            pass

    def before_storing(self) -> None:
        """Called before any measurement is stored. A subclass raises here to refuse it."""

    def add_probe(self, hardware: str, driver: str | None, result: dict[str, Any]) -> None:
        self._insert("probes", {"hardware": hardware, "driver": driver, "result": json.dumps(result)})

    def import_rows(self, probes: Sequence[StoredProbe], tunings: Sequence[Tuning]) -> None:
        """Append another host's probes and tunings in one transaction."""
        with self.transaction():
            self._insert("probes", *(vars(it) | {"result": json.dumps(it.result), "imported": True} for it in probes))
            self._insert("tunings", *(tuning.to_row() for tuning in tunings))

    def latest_probe(self, hardware: str, driver: str | None) -> dict[str, Any] | None:
        query = (
            "SELECT result FROM probes WHERE hardware = ? AND driver IS NOT DISTINCT FROM ? ORDER BY id DESC LIMIT 1"
        )
        return next((self._parse(result) for (result,) in self._select(query, hardware, driver)), None)

    def current_probes(self) -> list[StoredProbe]:
        """Return the latest probe of each hardware and driver."""
        query = """
            SELECT hardware, driver, result, recorded_at FROM probes
            QUALIFY row_number() OVER (PARTITION BY hardware, driver ORDER BY id DESC) = 1 ORDER BY id
        """
        return [StoredProbe(kind, driver, self._parse(result), at) for kind, driver, result, at in self._select(query)]

    def recent_probes(self, count: int) -> list[Dated[dict[str, Any]]]:
        """Return up to `count` probes for each of this host's devices, newest first."""
        query = f"""
            SELECT recorded_at, result FROM {CURRENT["probes"]} WHERE NOT imported
            QUALIFY row_number() OVER (PARTITION BY try(result ->> 'uuid') ORDER BY id DESC) <= ? ORDER BY id DESC
        """
        return [Dated(at, self._parse(result)) for at, result in self._select(query, count)]

    def add_links(self, result: dict[str, Any]) -> None:
        self._insert("links", {"result": json.dumps(result)})

    def latest_links(self) -> Dated[dict[str, Any]] | None:
        rows = self._select("SELECT recorded_at, result FROM links ORDER BY id DESC LIMIT 1", since=TABLES["links"])
        return next((Dated(at, self._parse(result)) for at, result in rows), None)

    def add_trial(self, key: Key, trial: Trial) -> None:
        self._insert("trials", asdict(key) | vars(trial) | {"config": json.dumps(dict(trial.config))})

    def trials(self, key: Key, after: datetime | None = None) -> list[Trial]:
        """Return the trials under `key`, oldest first."""
        query = f"""
            SELECT config, context, outcome, tokens_per_s, detail FROM {CURRENT["trials"]}
            WHERE {" AND ".join(f"{column} = ?" for column in _KEY_COLUMNS)} AND recorded_at > ? ORDER BY id
        """
        rows = self._select(query, *astuple(key), after or datetime.min)
        return [Trial(self._parse(config), *rest) for config, *rest in rows]

    def all_trials(self) -> dict[Key, list[Trial]]:
        """Return the trials under every key, oldest first."""
        query = f"""
            SELECT {_KEY}, list((config, context, outcome, tokens_per_s, detail) ORDER BY id) FROM {CURRENT["trials"]}
            GROUP BY {_KEY}
        """
        rows = self._select(query)
        return {Key(*key): [Trial(self._parse(config), *rest) for config, *rest in trials] for *key, trials in rows}

    def add_tuning(self, tuning: Tuning) -> None:
        self._insert("tunings", tuning.to_row())

    def current_tunings(self, model: str | None = None) -> list[Tuning]:
        """Return the latest tuning under each key, for one model key or for all, newest first."""
        return [dated.record for dated in self._tunings(f"WHERE model = coalesce(?, model) {_LATEST}", model)]

    def all_tunings(self) -> list[Dated[Tuning]]:
        """Return every tuning ever stored, newest first."""
        return self._tunings("")

    def _tunings(self, condition: str, *values: object) -> list[Dated[Tuning]]:
        columns = _KEY_COLUMNS + _TUNING_COLUMNS
        query = f"SELECT recorded_at, {', '.join(columns)} FROM {CURRENT['tunings']} {condition} ORDER BY id DESC"
        rows = [(at, dict(zip(columns, row, strict=True))) for at, *row in self._select(query, *values)]
        return [Dated(at, Tuning.from_row(row | {"config": self._parse(row["config"])})) for at, row in rows]

    def _insert(self, table: str, *rows: dict[str, Any]) -> None:
        self.before_storing()
        with self.transaction() as draft:
            [(last,)], now = draft.execute(f"SELECT coalesce(max(id), 0) FROM {table}").fetchall(), utc_now()
            insert_rows(draft, table, [{"id": at, "recorded_at": now} | row for at, row in enumerate(rows, last + 1)])

    def _select(self, query: str, *values: object, since: int = 1) -> list[tuple[Any, ...]]:
        """Run a query. Readers never migrate, so a file older than schema version `since` gives no rows."""
        if not self._draft and not self.exists():
            return []
        with self._reading() as (connection, version):
            return connection.execute(query, values).fetchall() if version >= since else []

    def _reading(self) -> AbstractContextManager[tuple[DuckDBPyConnection, int]]:
        return nullcontext((self._draft, VERSION)) if self._draft else reading(self.path)

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise StoreError(
                f"the store {self.path} holds a malformed record; move it, or name another with --db"
            ) from None
