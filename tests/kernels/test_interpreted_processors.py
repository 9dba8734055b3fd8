"""Penalties, bias, `min_tokens`, grammar masks and log-probabilities in Triton's interpreter."""

import pytest

from tests.support import batches
from tests.support.markers import slow_case
from tests.support.processors import check_late_masks, check_with_twins, every_kind

SMALL = {"programs": 2, "tile_rows": 16, "keys_per_thread": 2, "split_positions": 64}


def requests_for(kernel, steps):
    return every_kind(kernel.placement.spec.dims.vocab, steps)


@pytest.mark.parametrize(
    ("name", "rows", "changes"),
    [
        ("mini-shallow", 3, {}),
        slow_case("mini-ragged", 8, {"programs": 3, "protocol": "counter"}),
        slow_case("mini-split", 8, {"ranks": 2}),
        slow_case("lanes-sample", 4, {"programs": 1}),
    ],
)
def test_each_row_gets_the_tokens_and_logprobs_of_the_torch_twins(model, in_interpreter, name, rows, changes):
    kernel = in_interpreter(model(name), max_batch=8, **SMALL | changes)
    replies = check_with_twins(kernel, requests_for(kernel, 4)[:rows])
    assert len(replies[2]) == 3  # its end token is biased up, and comes as soon as min_tokens allows


@pytest.mark.slow
def test_the_one_row_build_agrees_with_the_twins(model, in_interpreter):
    kernel = in_interpreter(model("mini-shallow"), programs=2)
    for request in requests_for(kernel, 4):
        check_with_twins(kernel, [request])


@pytest.mark.slow
def test_a_reply_is_the_same_however_it_is_cut_into_launches(model, in_interpreter):
    kernel = in_interpreter(model("mini-shallow"), max_batch=8, **SMALL)
    requests = requests_for(kernel, 4)[:3]
    whole = batches.outputs_of(kernel, batches.prefilled(kernel, requests))
    kernel._launcher.max_steps = 1
    assert batches.outputs_of(kernel, batches.prefilled(kernel, requests)) == whole


@pytest.mark.slow
def test_a_late_mask_costs_a_launch_and_no_token(model, in_interpreter, monkeypatch):
    kernel = in_interpreter(model("mini-shallow"), programs=1)
    kernel._timeout_ms = 10_000
    check_late_masks(kernel, monkeypatch)
