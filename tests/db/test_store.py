"""The store: round trips, unusual paths, migrations, transactions and crashes."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import astuple, replace
from pathlib import Path

import duckdb
import pytest

from kogtune.db import schema
from kogtune.db.records import Key, StoreError, Trial, Tuning
from kogtune.db.store import Store
from tests.support.full_disk import full_disk
from tests.support.markers import slow_case

KEY = Key("a", "h", "m", "d", "1k", "b", "k")
TUNING = Tuning(KEY, {"warps": 8, "evict_first": True}, 160, 2.0, 1.0, "580")


def test_records_round_trip_and_past_tunings_are_kept(db):
    store = Store()
    trials = [Trial({"x": 1}, 160, "ok", 5.0), Trial({"x": 2}, 160, "hung", None, "'); DROP TABLE trials; --")]
    for trial in trials:
        store.add_trial(KEY, trial)
    store.add_tuning(replace(TUNING, tokens_per_s=9.0))
    store.add_tuning(TUNING)
    store.add_probe("h", None, {"n": 1})
    store.add_probe("h", None, {"n": 2})
    assert (store.trials(KEY), store.trials(replace(KEY, kernel="other"))) == (trials, [])
    assert store.current_tunings("m") == [TUNING]
    assert (store.latest_probe("h", None), store.latest_probe("h", "581")) == ({"n": 2}, None)
    with duckdb.connect(db, read_only=True) as connection:
        assert connection.sql("SELECT count(*) FROM tunings").fetchall() == [(2,)]


@pytest.mark.parametrize(
    "name", ['it\'s; a "store".db', "md:x", "what?.csv", "[a]*%20 저장소", "new/folder/s", ":memory:"]
)
def test_special_characters_in_a_path_are_taken_literally(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Store(name).add_tuning(TUNING)
    Store(name).add_tuning(TUNING)
    assert (tmp_path / name).is_file()
    assert Store(name).current_tunings("m") == [TUNING]


def test_a_write_keeps_symlinks_and_the_mode_and_removes_a_leftover_draft(db, tmp_path):
    Store().check_writable()
    db.chmod(0o640)
    (link := tmp_path / "link").symlink_to(db)
    for leftover in (".draft", ".draft.wal"):
        Path(f"{db}{leftover}").write_text("half")
    Store(link).add_tuning(TUNING)
    assert link.is_symlink()
    assert db.stat().st_mode & 0o777 == 0o640
    assert not list(tmp_path.glob("*.draft*"))
    assert Store().current_tunings("m") == [TUNING]


def test_a_write_ahead_log_left_by_another_process_is_applied(db):
    Store().add_tuning(TUNING)
    script = (
        "import duckdb, os, sys; c = duckdb.connect(sys.argv[1]); c.sql('UPDATE tunings SET context = 7'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, db], check=True)
    assert Path(f"{db}.wal").exists()
    Store().add_probe("h", None, {})
    assert Store().current_tunings("m") == [replace(TUNING, context=7)]


def test_a_full_disk_is_an_error_and_loses_nothing(db):
    Store().add_tuning(TUNING)
    before = db.read_bytes()
    with full_disk(len(before) // 2), pytest.raises(StoreError, match="can't write"):
        Store().add_probe("h", None, {})
    assert db.read_bytes() == before


def test_an_older_schema_is_migrated_on_the_next_write(db, monkeypatch):
    Store().add_tuning(TUNING)
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, "ALTER TABLE tunings ADD note TEXT"))
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)
    assert Store().current_tunings("m") == [TUNING]
    Store().check_writable()
    with duckdb.connect(db, read_only=True) as connection:
        assert connection.sql("SELECT schema_version, note FROM kogtune, tunings").fetchall() == [
            (schema.VERSION, None)
        ]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_older_store_is_fully_readable_before_and_after_its_migration(db, version):
    trial, key = Trial(TUNING.config, 160, "ok", 5.0), astuple(TUNING.key)[:7]
    with duckdb.connect(db) as connection:
        connection.execute(schema.MIGRATIONS[0])
        for table, rest in {"tunings": astuple(TUNING)[2:6], "trials": astuple(trial)[1:]}.items():
            row = *key, json.dumps(TUNING.config), *rest
            connection.execute(f"INSERT INTO {table} VALUES (1, now(){', ?' * len(row)})", row)
        connection.execute("""INSERT INTO probes VALUES (1, now(), 'h', NULL, '{"uuid": "u"}')""")
        connection.execute("".join(schema.MIGRATIONS[1:version]) + f"UPDATE kogtune SET schema_version = {version}")
    store, before = Store(), db.read_bytes()

    def contents():
        assert store.trials(TUNING.key) == [trial]
        return [[dated.record for dated in rows] for rows in (store.all_tunings(), store.recent_probes(5))]

    assert (contents(), store.latest_links(), db.read_bytes()) == ([[TUNING], [{"uuid": "u"}]], None, before)
    assert store.all_tunings()[0].record.measured_at == store.all_tunings()[0].recorded_at
    store.add_links({"gpus": []})
    store.add_tuning(named := replace(TUNING, model_name="named"))
    store.add_tuning(spread := replace(TUNING, key=replace(TUNING.key, lanes="2 GPUs"), devices=("u", "v")))
    assert contents() == [[spread, named, TUNING], [{"uuid": "u"}]]
    assert (store.latest_links().record, store.current_tunings("m")) == ({"gpus": []}, [spread, named])
    store.add_tuning(batched := replace(TUNING, key=replace(TUNING.key, max_batch=8)))
    store.add_trial(batched.key, failed := Trial(TUNING.config, 160, "hung"))
    assert store.current_tunings("m") == [batched, spread, named]
    assert store.all_trials() == {TUNING.key: [trial], batched.key: [failed]}


def test_a_transaction_sees_its_own_writes_and_an_error_discards_them():
    store = Store()
    with pytest.raises(KeyError), store.transaction():
        store.add_tuning(TUNING)
        assert (store.current_tunings(), Store().current_tunings()) == ([TUNING], [])
        raise KeyError
    assert store.current_tunings() == []


def test_each_device_keeps_its_own_recent_probes():
    for number, uuid in enumerate("aabaa"):
        Store().add_probe("h", None, {"uuid": uuid, "number": number})
    assert [dated.record["number"] for dated in Store().recent_probes(2)] == [4, 3, 2]


def test_the_store_imports_neither_torch_nor_optuna():
    script = "import sys, kogtune.db.store, kogtune.db.lookup; print({'torch', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(("readers", "kills", "least_writes", "least_reads"), [(2, 6, 2, 1), slow_case(8, 30, 10, 100)])
def test_killing_concurrent_readers_and_writers_loses_no_acknowledged_write(
    db, tmp_path, readers, kills, least_writes, least_reads
):
    roles, rng, logs = ["write"] * 2 + ["read"] * readers, random.Random(0), {"write": [], "read": []}

    def start(role):
        logs[role].append(log := tmp_path / f"{role}{len(logs[role])}")
        with log.open("w") as output:
            command = [sys.executable, Path(__file__).parents[1] / "support/store_client.py", role, db, log.name]
            return subprocess.Popen(command, stdout=output, stderr=output), log

    clients = [start(role) for role in roles]
    try:
        for _ in range(kills):
            victim = rng.choice([0, 1, rng.randrange(2, len(roles))])
            process, log = clients[victim]
            while not log.stat().st_size:  # wait until the client is working, so the kill doesn't hit its startup
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.3))
            os.kill(process.pid, signal.SIGKILL)
            assert process.wait() == -signal.SIGKILL, log.read_text()
            clients[victim] = start(roles[victim])
        assert all(process.poll() is None for process, _ in clients)
    finally:
        for process, _ in clients:
            process.kill()
            process.wait()

    acknowledged = {line for log in logs["write"] for line in log.read_text().splitlines()}
    assert len(acknowledged) >= least_writes
    assert acknowledged <= {tuning.key.hardware for tuning in Store().current_tunings("m")}
    seen = [list(map(int, log.read_text().splitlines())) for log in logs["read"]]  # int() fails on a traceback
    assert sum(map(len, seen)) >= least_reads
    assert all(counts == sorted(counts) for counts in seen)
