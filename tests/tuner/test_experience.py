"""Which earlier trials a search learns from."""

from dataclasses import replace

import pytest

from kogtune.db.records import Trial, Tuning
from kogtune.db.store import Store
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.tuner.experience import Task, experience_for, gather
from kogtune.tuner.search import Search
from tests.benchmarks.replay import RECORDED, Grid, placement_of
from tests.support.quantized import INT4_128, packed_as

GRID = Grid("llama-3.2-1b")
KEY = GRID.key


def key_of(shape):
    return replace(KEY, model=placement_of(shape).spec.key)


def test_a_nearer_shape_format_card_or_context_is_more_similar():
    def similarity(key, context=160):
        return Task.of(KEY, 160).similarity(Task.of(key, context))

    assert 1 == similarity(KEY) > similarity(KEY, 1000) > similarity(KEY, 32000)
    assert similarity(key_of("qwen3-1.7b")) > similarity(key_of("qwen3-8b")) > similarity(key_of("qwen3-32b"))
    others = (
        replace(KEY, kernel="older"),
        replace(KEY, hardware="another card"),
        replace(KEY, model=packed_as(GRID.placement.spec, INT4_128).key),
        replace(KEY, hardware="another card", architecture="gfx942"),
    )
    assert list(map(similarity, others)) == sorted(set(map(similarity, others)), reverse=True)


def test_the_stores_trials_of_a_similar_shape_lead_the_search_to_a_config_that_it_would_not_try():
    slowest = dict(min(GRID.speeds, key=GRID.speeds.get))
    assert slowest not in Search(GRID.space()).ask(12)
    upside_down = [Trial(dict(config), 80, "ok", 1e6 / speed) for config, speed in GRID.speeds.items()]
    experience = gather(KEY, 80, [(key_of("qwen3-1.7b"), upside_down)], [])
    tried = Search(GRID.space(), (), experience).ask(4)
    assert all(config["protocol"] == slowest["protocol"] for config in tried)


def test_experience_has_the_stores_and_the_shipped_studies_but_not_the_searchs_own_or_another_backends():
    store, key = Store(), key_of("qwen3-1.7b")
    with store.transaction():
        for other, context in (key, 160), (key, 500), (replace(key, backend="portable"), 160):
            store.add_trial(other, Trial({"context": context, "of": other.backend}, context, "ok", 1.0))
    studies = experience_for(key, 160, store).studies
    assert [study.trials[0].config for study in studies if "of" in study.trials[0].config] == [
        {"context": 500, "of": "hopper"}
    ]
    assert sum(len(study.trials) > 1 for study in studies) == len(RECORDED)
    assert sum(len(study.trials) == 1 for study in studies) > 10


@pytest.mark.parametrize(
    "model", ["", "[]", "{}", '{"hidden": 0}', KEY.model.replace("2048", "-1"), "[" * 10**5], ids=len
)
def test_an_imported_key_of_any_text_is_skipped(model):
    assert gather(KEY, 80, [], [Tuning(replace(KEY, model=model), {}, 80, 1.0, None, None)]).studies == []


def test_a_winner_with_other_parameters_or_odd_values_does_no_harm():
    configs = {}, {"gone": 1}, GRID.default | {"warps": "many", "copies": -1, "ring_kib": 10**400}, {"copies": True}
    winners = [Tuning(replace(KEY, kernel=str(n)), it, 80, 1.0, None, None) for n, it in enumerate(configs)]
    proposals = Search(GRID.space(), (), gather(KEY, 80, [], winners)).ask(12)
    assert [HopperBackend.is_legal(config, GRID.placement) for config in proposals] == [True] * 12
