"""The portable kernel's maths and synchronisation in Triton's interpreter, with a process for each CTA and no GPU."""

import gc
import os
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from kogtune import Engine, KogtuneError
from kogtune.engine.backends import interpreter, launcher
from kogtune.engine.sampling.sampler import Sampler
from kogtune.probes.chiplets import find_chiplets
from tests.support import recorded, sabotage
from tests.support.checkpoints import Rule, random_ids, relative_error
from tests.support.markers import slow_case
from tests.support.rules import check_logits

PROTOCOLS = "tagged", "counter"
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


@pytest.fixture
def interpreted(model, in_interpreter):
    """`interpreted(name, key=value)` returns a portable backend on the CPU, by default with three CTAs on any host."""
    return lambda name, **changes: in_interpreter(model(name), **{"programs": 3, "tile_rows": 16} | changes)


def process_id(kernel, cta):
    return kernel._launcher._workers[cta]._child._process.pid


# `make test` runs these. The tests below cover llama2 and ragged, with fewer tokens.
QUICK = [("llama3", "tagged"), ("mistral", "counter"), ("qwen2", "tagged"), ("qwen3", "counter")]
EVERY = product(["llama2", "llama3", "mistral", "qwen2", "qwen3", "ragged"], PROTOCOLS)


@pytest.mark.parametrize(("family", "protocol"), [case if case in QUICK else slow_case(*case) for case in EVERY])
def test_every_family_meets_the_accuracy_rule(model, interpreted, family, protocol):
    check_logits(interpreted(f"mini-{family}", protocol=protocol), model(f"mini-{family}"), 6)


@pytest.mark.parametrize(
    "changes",
    [
        {"programs": 1, "tile_rows": 4, "tiles_ahead": 3},  # several tile groups, none a multiple of tiles_ahead
        {"programs": 5, "tile_rows": 64, "tiles_ahead": 2},  # CTAs with no rows in some phases, or in any
        {"tile_rows": 32, "tile_width": 128, "tiles_ahead": 4, "double_buffer": True},  # chunks of two tile widths
    ],
    ids=["one-cta", "idle-ctas", "double-buffer"],
)
def test_awkward_configs_meet_the_accuracy_rule(model, interpreted, changes):
    check_logits(interpreted("mini-ragged", **changes), model("mini-ragged"), 2)


@pytest.mark.parametrize("family", ["qwen3", slow_case("mistral"), slow_case("gemma4"), slow_case("gpt-oss")])
def test_one_row_goes_over_to_attention_by_group(edited, in_interpreter, family):
    folder = edited(f"mini-{family}", max_position_embeddings=256)
    kernel = in_interpreter(folder, programs=4, tile_rows=16, stream_positions=128, split_positions=64)
    ids = random_ids(132, kernel.placement.spec.dims.vocab)
    rule = Rule(folder, ids)
    assert relative_error(kernel.logits(ids, 126), rule.exact[126:]) <= 1.1 * relative_error(
        rule.rough[126:], rule.exact[126:]
    )


@pytest.mark.parametrize(("protocol", "far"), [("tagged", False), slow_case("counter", True)])
def test_copies_near_each_chiplet_change_no_bit(model, interpreted, monkeypatch, protocol, far):
    def map_pages(launcher, pages):
        return find_chiplets(recorded.halves(sites=16, addresses=len(pages) // 1024))

    monkeypatch.setattr(interpreter.InterpreterLauncher, "map_pages", map_pages)
    kernel = interpreted("mini-ragged", protocol=protocol)
    expected = check_logits(kernel, model("mini-ragged"), 2)
    placed = replace(kernel.config, copies=2)
    kernel.configure(placed, far)
    assert kernel.config == placed
    assert torch.equal(check_logits(kernel, model("mini-ragged"), 2), expected)

    [workspace] = kernel._in_use
    shape, table = kernel._build.routes, workspace.near.tolist()
    assert set(table[:3]) == {0, 1}  # both copies were polled
    qkv = kernel._build.plan.buffers.qkv
    planned, *copies = (workspace.words[qkv + move] for move in (0, *table[256 + qkv // 1024 :: shape.pages]))
    assert planned == 0 != copies[0] == copies[1]


def test_a_noisy_map_turns_placement_off_with_one_warning(model, interpreted, monkeypatch, warnings):
    noise = recorded.halves(sites=16, addresses=129, noise=2000)
    monkeypatch.setattr(interpreter.InterpreterLauncher, "map_pages", lambda *_: find_chiplets(noise))
    kernel = interpreted("mini-shallow", copies=2)
    kernel.configure(replace(kernel.config, copies=2))
    assert kernel.config.copies == 1
    check_logits(kernel, model("mini-shallow"), 2)
    [warning] = warnings()
    assert "placement is off" in warning
    assert "noise" in warning


@every_protocol
def test_tags_wrap_round(model, interpreted, monkeypatch, protocol):
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.few_tags)
    kernel = interpreted("mini-shallow", programs=2, protocol=protocol)
    check_logits(kernel, model("mini-shallow"), len(sabotage.FEW_TAGS) + 2)
    [workspace] = kernel._in_use
    assert workspace.words[kernel._build.plan.buffers.qkv] & 255 in sabotage.FEW_TAGS


# Tags wrap at 254, and a step of this model takes one.
@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "steps"), [("tagged", 258), ("counter", 130)])
def test_tags_wrap_round_and_the_context_is_split(model, interpreted, protocol, steps):
    kernel = interpreted("mini-shallow", programs=2, protocol=protocol, split_positions=128, tile_rows=32)
    logits = check_logits(kernel, model("mini-shallow"), steps)
    Rule(model("mini-shallow"), random_ids(steps, 32)).check_logits(logits, start=steps - 6)


@every_protocol
def test_a_slow_cta_changes_no_bit(model, interpreted, monkeypatch, protocol):
    expected = check_logits(interpreted("mini-llama2", protocol=protocol), model("mini-llama2"), 2)
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta)
    assert torch.equal(check_logits(interpreted("mini-llama2", protocol=protocol), model("mini-llama2"), 2), expected)


@pytest.mark.parametrize("protocol", ["tagged", slow_case("counter")])
def test_a_slow_cta_breaks_the_logits_if_the_others_do_not_wait(model, interpreted, monkeypatch, protocol):
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta_and_no_wait)
    with pytest.raises(AssertionError):
        check_logits(interpreted("mini-llama2", protocol=protocol), model("mini-llama2"), 2)


@pytest.mark.parametrize(
    ("protocol", "harm", "error"),
    [
        ("tagged", signal.SIGSTOP, "gave up after waiting 300 ms"),
        slow_case("counter", signal.SIGSTOP, "gave up after waiting 300 ms"),
        ("tagged", signal.SIGKILL, "ended with status -9"),
    ],
)
def test_a_cta_that_never_answers_is_an_error_and_the_next_request_works(
    interpreted, monkeypatch, protocol, harm, error
):
    kernel = interpreted("mini-shallow", protocol=protocol)
    expected = list(kernel.decode([1, 2], Sampler(2)))
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_timeout_ms", 300)
        os.kill(process_id(kernel, 1), harm)
        with pytest.raises(KogtuneError, match=error):
            next(kernel.decode([1, 2], Sampler(5000)))
    assert list(kernel.decode([1, 2], Sampler(2))) == expected


def test_yarn_meets_the_accuracy_rule(model, interpreted):
    check_logits(interpreted("mini-yarn"), model("mini-yarn"), 4)


def test_short_launches_give_the_same_reply_and_end_at_an_end_token(interpreted):
    kernel, sampling = interpreted("mini-shallow"), Sampler(7, 1.0, seed=3)
    whole = list(kernel.decode([1, 2], sampling))
    kernel._launcher.max_steps = 3
    assert list(kernel.decode([1, 2], sampling)) == whole
    for end in whole[2:4]:  # a launch's last token, and the next one's first
        ended = kernel.decode([1, 2], replace(sampling, end_tokens=frozenset({end})))
        assert list(ended) == whole[: whole.index(end) + 1]


@pytest.mark.gpu
def test_a_gpu_with_a_watchdog_gets_short_launches_and_the_same_reply(model, loaded, backend, monkeypatch):
    sampling, replies, launches = Sampler(100, 1.0, seed=3, top_k=20), [], []
    for is_limited in (False, True):
        monkeypatch.setattr(launcher, "has_watchdog", lambda device, is_limited=is_limited: is_limited)
        kernel = loaded(model("qwen3"), backend)
        monkeypatch.setattr(kernel, "_launch", run := Mock(wraps=kernel._launch))
        replies.append(list(kernel.decode([1, 2], sampling)))
        launches.append(run.call_count)
    assert (replies[1], launches) == (replies[0], [1, 4])


def test_the_engine_prefills_samples_stops_and_cancels(model, edited):
    folder, prompt = model("mini-shallow", torch.float16), random_ids(600, 32)
    engine = Engine(folder, device="cpu", backend="portable")
    assert (engine.backend, engine.config_source) == ("portable", "default")
    greedy = engine.generate(prompt, 4).token_ids  # three KV splits, each of several blocks
    Rule(folder, prompt + greedy).check_greedy(prompt, greedy)

    sampling = Sampler(5, 0.8, seed=2**63 + 5)
    sampled = engine.generate([3], 5, sampling.temperature, sampling.seed).token_ids
    assert sampled == [sampling.choose(row, at) for at, row in enumerate(engine.logits([3, *sampled[:-1]]))]

    kernel = engine._core.backend
    ended = list(kernel.decode([3], Sampler(50, 0.8, sampling.seed, frozenset({sampled[2]}))))
    assert ended == sampled[: sampled.index(sampled[2]) + 1]
    tokens = kernel.decode([3], Sampler(8000))
    next(tokens)
    tokens.close()
    assert kernel._mailbox.chosen[7999] == -1


LEAVES_A_STREAM_OPEN = """
import sys
from kogtune import Engine
stream = Engine(sys.argv[1], "cpu", "portable").stream([1], 8000)
next(stream)
"""


def test_a_script_exits_with_a_stream_open_and_needs_no_particular_environment(model):
    command = [sys.executable, "-P", "-c", LEAVES_A_STREAM_OPEN, model("mini-shallow")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, timeout=120)
    assert (result.returncode, b"Traceback" in result.stderr) == (0, False), result.stderr


def test_ctrl_c_ends_the_ctas_and_the_next_request_works(interpreted, monkeypatch):
    kernel = interpreted("mini-shallow")
    tokens, cta = kernel.decode([1], Sampler(8000)), process_id(kernel, 0)
    first = next(tokens)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernel._launcher, "has_ended", Mock(side_effect=KeyboardInterrupt))  # while it waits for a token
        list(tokens)
    assert not psutil.pid_exists(cta)
    assert list(kernel.decode([1], Sampler(1))) == [first]


def test_a_dropped_engine_leaves_no_process_and_no_memory(model):
    def shared_files():
        return {path.name for path in Path("/proc/self/fd").iterdir() if "memfd:kogtune" in os.path.realpath(path)}

    gc.collect()
    before = shared_files()
    engine = Engine(model("mini-shallow"), "cpu", "portable")
    engine.generate([1], 1)
    cta = process_id(engine._core.backend, 0)
    assert shared_files() > before
    del engine
    gc.collect()
    assert not psutil.pid_exists(cta)
    assert shared_files() == before
