"""Probes, trials and tunings, in and out. Nothing is ever deleted."""

import json
import os
from dataclasses import asdict, astuple, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from kogtune.db.file import reading, writing
from kogtune.db.records import Key, StoreError, Trial, Tuning

_KEY_COLUMNS = [field.name for field in fields(Key)]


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

    def add_trial(self, key: Key, trial: Trial) -> None:
        self._insert("trials", asdict(key) | vars(trial) | {"config": json.dumps(dict(trial.config))})

    def trials(self, key: Key) -> list[Trial]:
        """Oldest first."""
        matches = " AND ".join(f"{column} = ?" for column in _KEY_COLUMNS)
        query = f"SELECT config, context, outcome, tokens_per_s, detail FROM trials WHERE {matches} ORDER BY id"
        return [Trial(self._parse(config), *rest) for config, *rest in self._select(query, *astuple(key))]

    def add_tuning(self, tuning: Tuning) -> None:
        row = asdict(tuning.key) | vars(tuning) | {"config": json.dumps(dict(tuning.config))}
        del row["key"]
        self._insert("tunings", row)

    def current_tunings(self, model: str) -> list[Tuning]:
        """The latest winner under each of a model's keys, newest first."""
        key = ", ".join(_KEY_COLUMNS)
        query = f"""
            SELECT [{key}], config, context, tokens_per_s, default_tokens_per_s, driver FROM tunings
            WHERE model = ? QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY id DESC) = 1 ORDER BY id DESC
        """
        return [Tuning(Key(*key), self._parse(config), *rest) for key, config, *rest in self._select(query, model)]

    def _insert(self, table: str, row: dict[str, Any]) -> None:
        row = row | {"recorded_at": datetime.now(UTC).replace(tzinfo=None)}
        next_id = f"(SELECT coalesce(max(id), 0) + 1 FROM {table})"
        with writing(self.path) as connection:
            statement = f"INSERT INTO {table} (id, {', '.join(row)}) VALUES ({next_id}{', ?' * len(row)})"
            connection.execute(statement, list(row.values()))

    def _select(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        if not self.exists():
            return []
        with reading(self.path) as connection:
            return connection.execute(query, values).fetchall()

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise StoreError(
                f"the store {self.path} holds a malformed record; move it, or name another with --db"
            ) from None
