"""Penalties, bias, `min_tokens`, grammar masks and log-probabilities in both monokernels."""

import pytest

from kogtune.engine.backends.mailbox import LOGPROB_STEPS
from kogtune.engine.sampling.sampler import Sampler
from tests.support import batches
from tests.support.processors import Sieve, check_late_masks, check_with_twins, every_kind

pytestmark = pytest.mark.gpu


@pytest.fixture
def load(model, loaded, backend):
    def kernel(name, ranks=1, **changes):
        return loaded(name if ":" in name else model(name), backend, ["cuda:0"] * ranks, **changes)

    return kernel


def requests_for(kernel, steps):
    return every_kind(kernel.placement.spec.dims.vocab, steps)


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        ("llama3", 1, {"copies": 2}),
        ("mistral", 1, {"protocol": "counter", "programs": 7}),
        ("lanes-eight", 1, {}),
        ("split-llama", 2, {}),
        ("ragged", 1, {}),
    ],
)
def test_rows_agree_with_the_twins_and_are_the_same_alone(load, name, ranks, changes):
    kernel = load(name, ranks, max_batch=8, **changes)
    requests = requests_for(kernel, 70)
    for request, reply in zip(requests, check_with_twins(kernel, requests), strict=True):
        [alone] = batches.outputs_of(kernel, batches.prefilled(kernel, [request]))
        assert [output[1:] for output in alone] == [output[1:] for output in reply]


@pytest.mark.parametrize("name", ["ragged", "shape:smollm2-135m"])
def test_the_one_row_build_agrees_with_the_twins(load, name):
    kernel = load(name)
    for request in requests_for(kernel, 40):
        check_with_twins(kernel, [request])


def test_a_reply_outlasts_the_records_of_one_launch(load):
    sampler = Sampler(LOGPROB_STEPS + 9, 1.0, frequency_penalty=0.5, logprobs=2)
    check_with_twins(load("llama3"), [([1], sampler, Sieve())])


def test_a_late_mask_costs_a_launch_and_no_token(load, monkeypatch):
    check_late_masks(load("llama3"), monkeypatch)


def test_a_cancelled_launch_does_not_wait_for_masks(load):
    kernel, request = load("llama3"), ([1], Sampler(50, 1.0), Sieve())
    expected = batches.run(kernel, batches.prefilled(kernel, [request]))
    steps = kernel.run(batches.prefilled(kernel, [request]))
    next(steps)
    steps.close()
    assert kernel._mailbox.chosen[49, 0] == -1
    assert batches.run(kernel, batches.prefilled(kernel, [request])) == expected
