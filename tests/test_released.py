"""Checks that each release's stored data still loads and its public names still exist. released.py recorded both."""

import fcntl
import json
import os
import shutil
import struct
from unittest import mock

import duckdb
import pytest

from kogtune import Engine, probing
from kogtune.daemon import settings
from kogtune.daemon.status import Status
from kogtune.db.store import Store
from kogtune.engine.tuning.usage_reports import UsageReportReader
from tests import released
from tests.released import plain
from tests.support import recorded

RELEASES = sorted((recorded.DATA / "released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, db):
    """Return a release's folder, after copying its store and its daemon's folder to this test's store path."""
    shutil.copy(request.param / released.STORE, db)
    shutil.copytree(request.param / f"{released.STORE}.d", Store().folder, copy_function=shutil.copy)
    return request.param


def read(path):
    return json.loads(path.read_bytes())


def lost(old, new, path=""):
    """List each value of `old` that `new` lacks or has changed. `new` may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [it for key in old for it in lost(old[key], new.get(key, ...), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [it for at, pair in enumerate(zip(old, new, strict=True)) for it in lost(*pair, f"{path}[{at}]")]
    return [] if old == new else [f"{path}: {old!r} became {new!r}"]


def missing(release, group, names):
    before = read(release / "names.json")[group]
    return [f"{kind}: {name}" for kind in before for name in set(before[kind]) - set(names[kind])]


def as_row(record):
    """Return a trial's or tuning's fields, flattened into the store's columns."""
    fields = plain(record)
    return fields.pop("key", {}) | fields


def parsed(rows, column, *left_out):
    return [
        {key: it for key, it in row.items() if key not in left_out} | {column: json.loads(row[column])} for row in rows
    ]


@pytest.mark.parametrize("is_written_to", [False, True])
def test_every_row_of_the_store_is_read(release, db, is_written_to):
    rows, store = plain(released.table_rows(db)), Store()
    if is_written_to:  # a write migrates the store
        store.check_writable()
        assert lost(rows, plain(released.table_rows(db))) == []
    tunings = [it.record for it in reversed(store.all_tunings())]
    assert lost(parsed(rows["tunings"], "config", "id", "recorded_at"), list(map(as_row, tunings))) == []
    trials = [plain(key) | as_row(it) for key in dict.fromkeys(it.key for it in tunings) for it in store.trials(key)]
    assert lost(parsed(rows["trials"], "config", "id", "recorded_at"), trials) == []
    probes = [plain(probing.Probe.from_json(it.result).to_json()) for it in store.current_probes()]
    assert lost([json.loads(row["result"]) for row in rows["probes"]], probes) == []
    assert lost(json.loads(rows["links"][-1]["result"]), plain(probing.latest_links(store).record)) == []


@pytest.mark.parametrize("source", ["store", "export"])
def test_lookup_finds_the_same_configs(release, db, kogtune_json, source):
    if source == "export":
        db.unlink()
        kogtune_json("import", release / "export.parquet")
    with released.on_an_h100(), mock.patch("kogtune.tuner.weight_formats.total_bytes", return_value=80 << 30):
        found = {arguments: kogtune_json("lookup", *arguments.split()) for arguments in released.LOOKUPS}
    assert lost(read(release / "meaning.json")["lookups"], found) == []
    assert ("pinned" in found["shape:qwen3-0.6b"]["reason"]) == (source == "store")


def test_the_export_is_imported_whole_and_exported_again(release, db, kogtune_json, tmp_path):
    def rows(path):
        table = duckdb.read_parquet(str(path)).order("kind, hardware, model, context_range, backend, lanes")
        return [dict(zip(table.columns, row, strict=True)) for row in table.select("*").fetchall()]

    db.unlink()
    assert kogtune_json("import", release / "export.parquet")["left_out"] == {}
    kogtune_json("export", tmp_path / "again.parquet")
    before = [{key: it for key, it in row.items() if key != "format"} for row in rows(release / "export.parquet")]
    assert lost(before, rows(tmp_path / "again.parquet")) == []


def test_the_daemons_settings_usage_reports_and_status_read_the_same(release):
    found = settings.load(str(release / "settings.toml"), [], {})
    assert lost(read(release / "meaning.json")["settings"], plain(found.model_dump())) == []
    folder = Store().folder
    notes = [read(path) for path in sorted(folder.glob("*.note"))]
    assert notes
    assert lost(notes, [plain(note.model_dump()) for note in UsageReportReader(folder).read()]) == []
    status = read(folder / "status.json")
    assert lost(status, plain(Status.model_validate(status).model_dump())) == []


def test_a_released_daemon_and_this_version_see_each_others_locks(release, model, kogtune_json):
    def lock(file, command, kind, start, length=1):
        answer = fcntl.fcntl(file, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
        return struct.unpack("hhqqi4x", answer)[0] != fcntl.F_UNLCK

    folder = Store().folder
    with (folder / "host.marks").open("r+") as host, (folder / "cpu.marks").open("r+") as cpu:
        lock(host, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, 2)
        assert lost(read(folder / "status.json"), kogtune_json("status")) == []
        with Engine(model("tiny"), "cpu").stream([1], 10**6, ignore_end=True) as stream:
            next(stream)
            assert lock(cpu, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 0)  # the engine's busy lock
            assert lock(cpu, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 16, 0)  # the engine's loaded lock


def test_keys_are_spelled_the_same(release):
    assert lost(read(release / "keys.json"), released.key_strings()) == []


def test_no_name_flag_or_default_is_gone(release):
    assert missing(release, "declared", released.declared_names()) == []


def test_no_command_has_lost_a_json_key(release, model, tmp_path):
    assert missing(release, "printed", released.printed_names(model("talker"), tmp_path)) == []


def test_no_route_has_lost_a_json_key_and_no_metric_is_gone(release, model, tmp_path):
    assert missing(release, "served", released.served_names(model("talker"), tmp_path)) == []
