"""`kogtune bench` with `--prompts` and `--speculate`."""

import json
from pathlib import Path

import pytest

from kogtune import KogtuneError
from kogtune.bench import replies
from kogtune.bench.prompts import read_prompts
from kogtune.engine.loader.checkpoint import Checkpoint

SETS = Path(__file__).parents[1] / "data" / "prompts"
CHAT = [{"role": "user", "content": "Zwei"}]


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("One\nTwo\n")
    return path


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", '\ufeffOne\u2028é\r\n\r\n{"Two"}', ["One\u2028é", '{"Two"}']),
        ("a.JSONL", f'\ufeff"One"\r\n \r\n{json.dumps({"messages": CHAT})}\r\n{{"prompt": "3"}}', ["One", CHAT, "3"]),
        ("a.json", json.dumps(["One", CHAT], indent=2), ["One", CHAT]),
    ],
)
def test_a_file_of_prompts_reads_as_people_save_it(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_prompts(tmp_path / name).values()) == expected


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", None, "can't read .*a.txt: No such file"),
        ("a.txt", b"\n \n", "has no prompts"),
        ("a.txt", "One".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'"One"\n{"text": "Two"}', "line 2 must be a string"),
        ("a.jsonl", b'"One"\n\nTwo', "line 3 is not JSON"),
        ("a.json", b'{"prompt": "One"}', "must hold a list"),
        ("a.json", b"[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, data, words):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(KogtuneError, match=words):
        read_prompts(tmp_path / name)


def test_the_sets_that_the_docs_time_have_twenty_different_prompts_or_more():
    assert [len(set(read_prompts(SETS / f"{name}.jsonl").values())) >= 20 for name in ("editing", "chat")] == [True] * 2


def test_a_reply_loops_if_it_mostly_repeats_itself():
    text = list(range(40))
    assert [replies.is_loop(it) for it in ([], text, text + text[:20], text * 3, [1] * 12)] == [0, 0, 0, 1, 1]


def test_real_text_is_timed_with_drafts_and_without_and_loops_are_left_out(
    kogtune, kogtune_json, model, prompts, monkeypatch
):
    folder, seen = model("talker"), []
    monkeypatch.setattr(replies, "is_loop", lambda tokens: seen.append(tokens) or len(seen) == 1)
    arguments = "bench", folder, "--device", "cpu", "--prompts", prompts, "--new-tokens", 17, "--runs", 1
    result = kogtune_json(*arguments, "--speculate", folder)
    assert (result["prompts"], result["loops"], result["reply_tokens"]) == (2, 1, 17)
    drafts = result["drafts"]
    assert (drafts["changed_replies"], drafts["tokens_per_step"] > 2, drafts["acceptance"] > 0.5) == (0, True, True)
    assert drafts["speedup"] == pytest.approx(result["tokens_per_s"] / drafts["plain_tokens_per_s"])
    assert "tokens a step" in kogtune(*arguments, "--speculate", "ngram").stdout
    assert "Drafts" not in kogtune(*arguments).stdout


def test_random_weights_and_random_prompts_claim_no_gain(kogtune_json, model, prompts, monkeypatch):
    arguments = "bench", model("talker"), "--device", "cpu", "--new-tokens", 4, "--runs", 1, "--speculate", "ngram"
    assert list(kogtune_json(*arguments)["drafts"]) == ["reason"]
    monkeypatch.setattr(Checkpoint, "random_weights", True)
    assert list(kogtune_json(*arguments, "--prompts", prompts)["drafts"]) == ["reason"]


def test_prompts_go_with_no_option_for_a_random_prompt_and_must_fit(kogtune, refused, model, prompts):
    result = kogtune("bench", model("talker"), "--prompts", prompts, "--batch", 2)
    assert (result.exit_code, "--batch is for a random prompt" in result.stderr) == (2, True)
    assert "line 1: the prompt is too long" in refused(
        "bench", model("talker"), "--prompts", prompts, "--max-context", 4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("has_model", [False, True])
def test_a_monokernel_times_a_step_with_drafts(kogtune_json, model, has_model):
    result = kogtune_json("bench", model("tiny"), "--runs", 1, "--speculate", model("tiny") if has_model else "ngram")
    drafts = result["drafts"]
    assert drafts["drafted"] == (4 if has_model else 7)
    assert drafts["plain_steps"] == pytest.approx(drafts["step_ms"] / drafts["plain_ms"])
