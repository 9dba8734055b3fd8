"""The `history`, `rollback` and `pin` commands."""

import shlex
from dataclasses import asdict, replace

import pytest

from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.loader import target
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.tuning.selection import Tunings
from kogtune.tuner import weight_formats
from kogtune.tuner.pins import refuse_if_pinned
from tests.support.builds import CARDS

MODEL = "shape:smollm2-135m", "--max-context", 2048


@pytest.fixture(autouse=True)
def h100(monkeypatch, nothing_shipped):
    monkeypatch.setattr(target, "find_device", lambda wanted: CARDS["sm_90"])
    monkeypatch.setattr(target, "free_bytes", lambda device: 80 << 30)
    monkeypatch.setattr(weight_formats, "total_bytes", lambda device: 80 << 30)


@pytest.fixture
def run(kogtune_json):
    return lambda command, *arguments: kogtune_json(command, *MODEL, *arguments)


def add_tuning(backoff_ns, speed=2.0, backend="hopper", context=160, changes=None, without=None, max_batch=1, **key):
    """Store the default config with this `backoff_ns`, which the tests use to tell tunings apart."""
    placed = resolve(Options(MODEL[0], backend=backend, max_batch=max_batch))
    config = asdict(placed.backend.default_config(placed.placement)) | {"backoff_ns": backoff_ns} | (changes or {})
    config.pop(without, None)
    Store().add_tuning(Tuning(replace(placed.key(context), **key), config, context, speed, 1.0, None))


def test_repeated_rollbacks_go_back_to_the_default_and_keep_the_history(run, kogtune):
    add_tuning(32), add_tuning(128), add_tuning(128)
    add_tuning(32, context=2000), add_tuning(32, hardware="another card")
    assert [(it["number"], it["in_use"]) for it in run("history")["entries"]] == [
        (1, False),
        (2, False),
        (3, True),
        (4, True),
    ]
    for backoff_ns in (32, 0):
        assert run("rollback")["pinned"]
        assert run("lookup")["config"]["backoff_ns"] == backoff_ns
    assert "no other config came before" in kogtune("rollback", *MODEL).stderr
    assert run("rollback", "--to", 2)["config"] == run("lookup")["config"]
    assert [it["origin"] for it in run("history")["entries"]] == ["tuned"] * 4 + ["rollback"] * 3
    assert not run("history")["entries"][3]["pinned"]
    assert "backoff_ns=128" in next(line for line in kogtune("history", *MODEL).stdout.splitlines() if "pinned" in line)


def test_a_rollback_skips_an_equal_config_stored_before_a_parameter_existed(run):
    add_tuning(128), add_tuning(32, kernel="older", without="stream_positions"), add_tuning(32)
    assert run("rollback")["config"]["backoff_ns"] == 128


def test_a_pin_that_cannot_run_does_not_block_a_search():
    add_tuning(32, kernel="older", changes={"gone": 1})
    Store().add_tuning(Store().current_tunings()[0].with_origin("pin", pinned=True))
    refuse_if_pinned(Store(), placed := resolve(Options(MODEL[0])), 160)
    add_tuning(128)
    assert Tunings(placed, Store()).choose(160).config.backoff_ns == 128


def test_a_pin_outlasts_a_new_kernel_and_a_faster_backend_until_it_is_released(run, kogtune):
    add_tuning(32, kernel="older")
    assert run("pin") == run("pin")
    add_tuning(128), add_tuning(128, speed=9.0, backend="portable")
    found = run("lookup")
    assert (found["backend"], found["config"]["backoff_ns"], found["source"]) == ("hopper", 32, "nearest")
    assert "pinned" in found["reason"]
    assert f"is pinned; run `kogtune pin {MODEL[0]} --release`" in kogtune("tune", *MODEL).stderr
    assert not run("pin", "--release")["pinned"]
    assert run("lookup")["backend"] == "portable"
    assert [it["origin"] for it in run("history")["entries"]] == ["tuned", "pin", "tuned", "tuned", "release"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("pin", "--context", 2000), "no tuning is in use"),
        (("pin", "--release"), "nothing is pinned"),
        (("rollback", "--to", 9), "there is no entry 9"),
        (("rollback",), "can't run here, as it has another version's parameters"),
    ],
)
def test_an_impossible_pin_or_rollback_is_refused_and_changes_nothing(kogtune, db, arguments, error):
    add_tuning(32, changes={"retired": 1}, kernel="older"), add_tuning(128)
    before, result = db.read_bytes(), kogtune(arguments[0], *MODEL, *arguments[1:])
    assert (result.exit_code, db.read_bytes()) == (1, before)
    assert error in result.stderr


def test_a_model_with_no_tunings_has_an_empty_history(run, db):
    assert (run("history"), db.exists()) == ({"entries": []}, False)


def test_entries_are_numbered_from_one_despite_other_cards_tunings(run):
    add_tuning(32, hardware="another card"), add_tuning(128)
    assert [it["number"] for it in run("history")["entries"]] == [1]


def test_the_command_that_pin_prints_releases_it_as_typed(kogtune, run):
    add_tuning(32, backend="portable", context=2000)
    printed = kogtune("pin", *MODEL, "--backend", "portable", "--context", 2000).stdout
    assert kogtune(*shlex.split(printed.split("`")[1])[1:]).exit_code == 0
    assert run("history")["entries"][-1]["origin"] == "release"


def test_history_explains_the_numbers_that_it_skips(kogtune):
    add_tuning(32), add_tuning(32, backend="portable")
    assert "other backends" in kogtune("history", *MODEL, "--backend", "portable").stdout
    assert "other backends" not in kogtune("history", *MODEL).stdout


def test_each_batch_size_has_its_own_history_and_pins(kogtune, run):
    add_tuning(128), add_tuning(32, max_batch=8), add_tuning(128, context=2000, max_batch=8)
    assert [(it["max_batch"], it["in_use"]) for it in run("history")["entries"]] == [(1, True)]
    batched = run("history", "--max-batch", 8)["entries"]
    assert [(it["max_batch"], it["in_use"]) for it in batched] == [(8, False), (8, True)]
    printed = kogtune("rollback", *MODEL, "--max-batch", 8).stdout
    assert [run("lookup", "--max-batch", size)["config"]["backoff_ns"] for size in (1, 8)] == [128, 32]
    assert "nothing is pinned" in kogtune("pin", *MODEL, "--release").stderr
    assert "a batch of 8 is pinned" in kogtune("tune", *MODEL, "--max-batch", 8).stderr
    assert "`kogtune tune --max-batch 4` makes one" in kogtune("pin", *MODEL, "--max-batch", 4).stderr
    assert kogtune(*shlex.split(printed.split("`")[1])[1:]).exit_code == 0
    assert run("history", "--max-batch", 8)["entries"][-1]["origin"] == "release"
