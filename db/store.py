"""Probes, trials and tunings, in and out. Nothing is ever deleted."""

import json
import os
from dataclasses import asdict, astuple, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from kogtune.db.file import reading, writing
from kogtune.db.records import Dated, Key, StoreError, Trial, Tuning
from kogtune.db.schema import TABLES

_KEY_COLUMNS = [field.name for field in fields(Key)]
_KEY = ", ".join(_KEY_COLUMNS)
# A table as it is today, whatever the file's version. Rows from before a column have NULL there.
_CURRENT = """(
    SELECT * REPLACE (coalesce(lanes, '') AS lanes, coalesce(devices, []) AS devices) FROM (
        FROM {} UNION ALL BY NAME
        SELECT NULL::TEXT AS model_name, NULL::TEXT AS lanes, NULL::TEXT[] AS devices WHERE false
    )
)"""
_TRIALS, _TUNINGS = map(_CURRENT.format, ("trials", "tunings"))


class Store:
    """A missing file reads as empty, and the first write creates it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        default = os.environ.get("KOGTUNE_DB") or user_data_path("kogtune") / "kogtune.duckdb"
        self.path = Path(os.path.expanduser(path or default))

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def check_writable(self) -> None:
        """Fail now, rather than after the work whose result can't be kept."""
        with writing(self.path):
            pass

    def add_probe(self, hardware: str, driver: str | None, result: dict[str, Any]) -> None:
        self._insert("probes", {"hardware": hardware, "driver": driver, "result": json.dumps(result)})

    def latest_probe(self, hardware: str, driver: str | None) -> dict[str, Any] | None:
        query = (
            "SELECT result FROM probes WHERE hardware = ? AND driver IS NOT DISTINCT FROM ? ORDER BY id DESC LIMIT 1"
        )
        return next((self._parse(result) for (result,) in self._select(query, hardware, driver)), None)

    def recent_probes(self, count: int) -> list[Dated[dict[str, Any]]]:
        """Up to `count` for each device, newest first."""
        query = """
            SELECT recorded_at, result FROM probes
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

    def trials(self, key: Key) -> list[Trial]:
        """Oldest first."""
        matches = " AND ".join(f"{column} = ?" for column in _KEY_COLUMNS)
        query = f"SELECT config, context, outcome, tokens_per_s, detail FROM {_TRIALS} WHERE {matches} ORDER BY id"
        return [Trial(self._parse(config), *rest) for config, *rest in self._select(query, *astuple(key))]

    def add_tuning(self, tuning: Tuning) -> None:
        row = asdict(tuning.key) | vars(tuning) | {"config": json.dumps(dict(tuning.config))}
        row["devices"] = list(tuning.devices)
        del row["key"]
        self._insert("tunings", row)

    def current_tunings(self, model: str) -> list[Tuning]:
        """The latest winner under each of a model's keys, newest first."""
        latest = f"WHERE model = ? QUALIFY row_number() OVER (PARTITION BY {_KEY} ORDER BY id DESC) = 1"
        return [dated.record for dated in self._tunings(latest, model)]

    def all_tunings(self) -> list[Dated[Tuning]]:
        """Newest first."""
        return self._tunings("")

    def _tunings(self, condition: str, *values: object) -> list[Dated[Tuning]]:
        query = f"""
            SELECT recorded_at, [{_KEY}], config, devices, context, tokens_per_s, default_tokens_per_s, driver,
                   model_name
            FROM {_TUNINGS} {condition} ORDER BY id DESC
        """
        rows = self._select(query, *values)
        return [
            Dated(at, replace(Tuning(Key(*key), self._parse(config), *rest), devices=tuple(devices)))
            for at, key, config, devices, *rest in rows
        ]

    def _insert(self, table: str, row: dict[str, Any]) -> None:
        row = row | {"recorded_at": datetime.now(UTC).replace(tzinfo=None)}
        next_id = f"(SELECT coalesce(max(id), 0) + 1 FROM {table})"
        with writing(self.path) as connection:
            statement = f"INSERT INTO {table} (id, {', '.join(row)}) VALUES ({next_id}{', ?' * len(row)})"
            connection.execute(statement, list(row.values()))

    def _select(self, query: str, *values: object, since: int = 1) -> list[tuple[Any, ...]]:
        """Readers never migrate, so a file of a version before `since` has no rows to give."""
        if not self.exists():
            return []
        with reading(self.path) as (connection, version):
            return connection.execute(query, values).fetchall() if version >= since else []

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise StoreError(
                f"the store {self.path} holds a malformed record; move it, or name another with --db"
            ) from None
