"""Tests of the reference's experts against transformers, and of the accuracy rule for experts."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.accuracy import Yardstick, relative_error, routing_problem
from kogtune.engine.reference.routing import empty_choices, route
from kogtune.kernels.dimensions import Experts
from tests.engine.reference.pools import load
from tests.support.checkpoints import SPARSE, random_ids
from tests.support.experts import check_experts

IDS = random_ids(40, 41)


@pytest.mark.parametrize("name", SPARSE)
def test_float32_logits_match_after_a_chunked_prefill(model, name, monkeypatch):
    monkeypatch.setattr(Placement, "prefill_chunk", 16)
    backend, _ = load(model(name), dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(model(name), dtype=torch.float32, experts_implementation="eager")
    assert relative_error(backend.logits(IDS, 35), theirs(torch.tensor([IDS])).logits[0, 35:].detach()) < 2e-5


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["qwen3-moe", "granitemoe"])
def test_16_bit_logits_and_choices_meet_the_rule(model, loaded, name, ranks, device, monkeypatch):
    monkeypatch.setattr(Placement, "prefill_chunk", 16)
    backend = loaded(model(name), "torch", [device] * ranks)
    _, choices = check_experts(backend, model(name), IDS, prefilled=30)
    dims = backend.placement.spec.dims
    assert [bool((it == -1).all()) for it in choices] == [at not in dims.experts.layers for at in range(dims.layers)]


def test_the_lower_id_wins_a_tie():
    scores = torch.zeros(2, 300)
    scores[1, [7, 200]] = 1
    assert route(scores, Experts(300, 3, 8, (0,))).choices.tolist() == [[0, 1, 2], [7, 200, 0]]


def test_a_near_tie_is_a_gap_that_the_measured_error_could_overturn():
    exact = torch.tensor([[3.0, 2.0, 1.99, 0.0]])
    rough, flipped = exact + torch.tensor([0.004, 0.0, 0.0, -0.006]), torch.tensor([[2, 0]])
    assert routing_problem(flipped, exact, rough) is None
    assert "token 0 passed over" in routing_problem(flipped, exact, (exact + rough) / 2)
    assert "twice" in routing_problem(torch.tensor([[0, 0]]), exact, rough)


def test_the_yardstick_follows_the_choices_and_rejects_wrong_ones(model):
    backend, reference = load(model("mini-granitemoe"))
    spec, weights = backend.placement.spec, [reference.ranks[0].weights]
    choices = empty_choices(spec.dims, len(IDS))
    logits = backend.logits(IDS, 30, choices=choices)
    yardstick = Yardstick.measure(spec, weights, IDS, 30, choices.flip(2))
    assert yardstick.problem(logits) is None and "off by" in yardstick.problem(logits.roll(1, 0))
    choices[1, 35] = torch.tensor([it for it in range(6) if it not in choices[1, 35]])
    forced = Yardstick.measure(spec, weights, IDS, 30, choices)
    assert ((forced.exact - yardstick.exact).abs() > 1e-4).any(1).nonzero().tolist() == [[5]]
    assert "in layer 1, token 35 passed over" in forced.problem(forced.exact)
    choices[0, 3, 0] = -1
    assert "doesn't exist" in Yardstick.measure(spec, weights, IDS, 30, choices).problem(logits)
    with pytest.raises(ValueError, match="needs the backend's choices"):
        Yardstick.measure(spec, weights, IDS, 30)
