"""Which config an engine starts with, whatever the store holds and whatever state it is in."""

from dataclasses import replace

import duckdb
import pytest

from kogtune import Engine
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.loader.target import Options, resolve
from kogtune.probes.identity import identify

CONFIG = {"threads": 1, "compute_dtype": "float32"}


@pytest.fixture
def stored(model):
    key = resolve(Options(model("tiny"), "cpu")).key(160)

    def add(config=CONFIG, driver=None, **differences):
        Store().add_tuning(Tuning(replace(key, **differences), config, 160, 2.0, 1.0, driver))

    return add


@pytest.fixture
def lookup(model, kogtune_json):
    return lambda *arguments: kogtune_json("lookup", model("tiny"), "--device", "cpu", *arguments)


@pytest.mark.parametrize(
    ("differences", "source", "reason"),
    [
        ({}, "tuned", "tuned for this device"),
        ({"driver": "535"}, "tuned", "retune is due"),
        ({"hardware": "other"}, "nearest", "other hardware"),
        ({"kernel": "older"}, "nearest", "another version of the kernel"),
        ({"context_range": "long"}, "nearest", "another context range"),
        ({"dtype": "float16"}, "nearest", "another dtype"),
        ({"architecture": "sm_90"}, "default", "no tuning"),
        ({"model": "other"}, "default", "no tuning"),
        ({"backend": "hopper"}, "default", "no tuning"),
        ({"hardware": "other", "config": CONFIG | {"threads": 10_000}}, "default", "10000 threads don't fit"),
        ({"config": {"retired": 1}}, "default", "can run here"),
    ],
)
def test_only_an_exact_key_is_tuned(stored, lookup, differences, source, reason):
    stored(**differences)
    found = lookup()
    assert found["source"] == source
    assert reason in found["reason"]
    assert (found["config"] == CONFIG) == (source != "default")


def test_the_measured_speed_is_printed(stored, kogtune, model):
    stored()
    assert (
        "2.0 tokens/s at context 160, when it was tuned" in kogtune("lookup", model("tiny"), "--device", "cpu").stdout
    )


@pytest.mark.skipif(identify("cpu").hardware.units < 2, reason="needs two cores")
def test_omp_num_threads_caps_the_default_and_a_tuning(stored, lookup, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert lookup()["config"]["threads"] == 1
    stored(CONFIG | {"threads": 2})
    assert (lookup()["config"], "OMP_NUM_THREADS" in lookup()["reason"]) == (CONFIG, True)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert lookup()["config"]["threads"] == 2


def test_lookup_prefers_the_same_hardware_to_the_same_kernel_version(stored, lookup):
    stored(kernel="older")
    stored(CONFIG | {"compute_dtype": "bfloat16"}, hardware="other")
    assert lookup()["config"] == CONFIG


def test_a_request_uses_the_range_that_its_context_falls_in(stored, model, warnings):
    stored(context_range="8k")
    engine = Engine(model("tiny"), "cpu")
    assert (engine.config_source, engine.generate([1] * 1020, 4).config_source) == ("nearest", "nearest")
    assert engine.generate([1] * 1021, 4).config_source == "tuned"
    assert warnings() == []


def test_the_stored_config_is_the_one_that_runs(stored, model):
    exact = Engine(model("tiny"), "cpu", dtype="float32").logits([1, 2, 3])
    assert not Engine(model("tiny"), "cpu").logits([1, 2, 3]).allclose(exact, atol=1e-5)
    stored()
    assert Engine(model("tiny"), "cpu").logits([1, 2, 3]).allclose(exact, atol=1e-5)


def sql(statement):
    def run(path):
        with duckdb.connect(path) as connection:
            connection.execute(statement)

    return run


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("my notes\n"),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:20_000]),
    "corrupted": lambda path: path.write_bytes(path.read_bytes()[:20_000].ljust(path.stat().st_size, b"\x5a")),
    "foreign": sql("DROP TABLE kogtune"),
    "newer": sql("UPDATE kogtune SET schema_version = 99"),
    "read-only": lambda path: (sql("DELETE FROM tunings")(path), path.chmod(0o444)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_store_means_defaults_and_one_warning_and_is_never_overwritten(
    stored, model, db, kogtune, warnings, damage
):
    stored()
    DAMAGE[damage](db)
    before = db.read_bytes()
    engine = Engine(model("tiny"), "cpu")
    assert engine.generate([1], 2).config_source == engine.config_source == "default"
    assert len(warnings()) == 1
    for command in (["probe"], ["tune", model("tiny")]):
        result = kogtune(*command)
        [line] = result.stderr.splitlines()
        assert result.exit_code == 1
        assert str(db) in line
    assert db.read_bytes() == before


def test_a_missing_store_is_one_warning_and_is_not_created(model, db, warnings):
    assert Engine(model("tiny"), "cpu").config_source == "default"
    assert len(warnings()) == 1
    assert not db.exists()


def test_a_read_only_store_still_serves_what_it_has(stored, lookup, db):
    stored()
    db.chmod(0o444)
    assert lookup()["source"] == "tuned"


def test_the_flag_outranks_the_environment(stored, lookup, tmp_path):
    stored()
    assert lookup("--db", tmp_path / "other")["source"] == "default"
