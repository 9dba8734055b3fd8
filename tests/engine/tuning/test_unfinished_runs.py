"""When `kogtune tune` stops, and what it does with an unfinished confirmation or a pin that can't run."""

from dataclasses import replace

import pytest

from kogtune.daemon.due_jobs import Deployment, plan_jobs
from kogtune.daemon.settings import Settings
from kogtune.daemon.survey import survey
from kogtune.db.store import Store

pytestmark = pytest.mark.usefixtures("gpus", "instant_trials")

MODEL = "shape:smollm2-135m"
TUNE = "tune", MODEL, "--device", "cuda:0"


def daemons_reason():
    found = survey([Deployment(MODEL, "cuda:0")], Store())
    return plan_jobs(found, {}, Settings(), now=0)[-1].reason


def test_an_unconfirmed_tuning_stays_due_until_a_run_has_resumed_and_finished_it(kogtune_json):
    assert kogtune_json(*TUNE, "--budget", "0.001s")["confirmed"] is False
    assert daemons_reason() == "its last confirmation is unfinished"
    resumed = kogtune_json(*TUNE)
    assert (resumed["confirmed"], resumed["trials"], resumed["new_trials"]) == (True, 1, {})
    assert daemons_reason() == "up to date"


def test_a_run_at_another_context_searches_and_ends_the_unfinished_confirmation(kogtune_json):
    kogtune_json(*TUNE, "--budget", "0.001s")
    assert kogtune_json(*TUNE, "--context", 200, "--trials", 2)["new_trials"] == {"ok": 2}
    assert daemons_reason() == "up to date"


def test_a_search_stops_early_only_if_no_number_of_trials_is_given(kogtune_json, monkeypatch):
    monkeypatch.setattr("kogtune.tuner.search.Search.may_gain", lambda _: False)
    assert [kogtune_json(*TUNE, *flags)["new_trials"] for flags in ((), ("--trials", 14))] == [{"ok": 12}, {"ok": 14}]


def test_a_search_names_the_illegal_pin_that_its_winner_replaces(kogtune, kogtune_json):
    kogtune_json(*TUNE, "--trials", 1)
    [tuning] = Store().current_tunings()
    Store().add_tuning(replace(tuning, config=tuning.config | {"warps": 3}).with_origin("pin", pinned=True))
    result = kogtune(*TUNE, "--trials", 1)
    assert result.exit_code == 0
    assert "The pinned config can't run here" in result.stderr
    assert "warps=3" in result.stderr
    assert [(it.pinned, it.config) for it in Store().current_tunings()] == [(False, tuning.config)]
