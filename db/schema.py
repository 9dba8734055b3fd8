"""The store's tables, and the migrations that bring an older file up to date."""

from pathlib import Path

import duckdb

from kogtune.db.records import StoreError

_KEY = """architecture TEXT NOT NULL, hardware TEXT NOT NULL, model TEXT NOT NULL, dtype TEXT NOT NULL,
          context_range TEXT NOT NULL, backend TEXT NOT NULL, kernel TEXT NOT NULL"""
# Rows are only ever added, and `id` gives their order.
_ROW = "id BIGINT NOT NULL, recorded_at TIMESTAMP NOT NULL"

# Entry n takes a store from version n to n + 1. Add entries; never edit one.
MIGRATIONS = (
    f"""
    CREATE TABLE kogtune (schema_version INTEGER NOT NULL);
    INSERT INTO kogtune VALUES (0);
    CREATE TABLE probes ({_ROW}, hardware TEXT NOT NULL, driver TEXT, result TEXT NOT NULL);
    CREATE TABLE trials ({_ROW}, {_KEY}, config TEXT NOT NULL, context INTEGER NOT NULL,
                         outcome TEXT NOT NULL, tokens_per_s DOUBLE, detail TEXT NOT NULL);
    CREATE TABLE tunings ({_ROW}, {_KEY}, config TEXT NOT NULL, context INTEGER NOT NULL,
                          tokens_per_s DOUBLE NOT NULL, default_tokens_per_s DOUBLE, driver TEXT);
    """,
    f"""
    CREATE TABLE links ({_ROW}, result TEXT NOT NULL);
    ALTER TABLE tunings ADD model_name TEXT;
    """,
    """
    ALTER TABLE trials ADD lanes TEXT;
    ALTER TABLE tunings ADD lanes TEXT;
    ALTER TABLE tunings ADD devices TEXT[];
    """,
    """
    ALTER TABLE probes ADD imported BOOLEAN;
    ALTER TABLE tunings ADD layers INTEGER;
    ALTER TABLE tunings ADD origin TEXT;
    ALTER TABLE tunings ADD pinned BOOLEAN;
    ALTER TABLE tunings ADD measured_at TIMESTAMP;
    """,
    """
    ALTER TABLE trials ADD max_batch INTEGER;
    ALTER TABLE tunings ADD max_batch INTEGER;
    """,
)
VERSION = len(MIGRATIONS)
TABLES = {"probes": 1, "trials": 1, "tunings": 1, "links": 2}  # the schema version that added each table


def _with_defaults(table: str, **defaults: str) -> str:
    """Return a subquery of `table` that fills in defaults where these columns are missing or NULL.

    An older file lacks the columns, and rows written before a migration have NULL in them.
    """
    filled = ", ".join(f"coalesce({column}, {default}) AS {column}" for column, default in defaults.items())
    blank = ", ".join(f"NULL AS {column}" for column in defaults)
    return f"(SELECT * REPLACE ({filled}) FROM (FROM {table} UNION ALL BY NAME SELECT {blank} WHERE false))"


# Subqueries that give each table its current columns, whatever the file's schema version.
CURRENT = {
    "probes": _with_defaults("probes", imported="false"),
    "trials": _with_defaults("trials", lanes="''", max_batch="1"),
    "tunings": _with_defaults(
        "tunings",
        model_name="NULL",
        lanes="''",
        max_batch="1",
        devices="[]::TEXT[]",
        layers="NULL",
        origin="'tuned'",
        pinned="false",
        measured_at="recorded_at",
    ),
}


def read_version(connection: duckdb.DuckDBPyConnection, path: Path) -> int:
    """Return the file's schema version. Raise StoreError if the file is not a store, or is too new."""
    try:
        [(version,)] = connection.execute("SELECT schema_version::INTEGER FROM kogtune").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException, ValueError):
        raise StoreError(f"{path} is not a kogtune store; name another with --db") from None
    if version > VERSION:
        raise StoreError(
            f"the store {path} has schema version {version} and this kogtune supports up to {VERSION}; "
            "upgrade kogtune, or name another store with --db"
        )
    return int(version)


def migrate(connection: duckdb.DuckDBPyConnection, version: int) -> None:
    for migration in MIGRATIONS[version:]:
        connection.execute(migration)
    connection.execute(f"UPDATE kogtune SET schema_version = {VERSION}")
