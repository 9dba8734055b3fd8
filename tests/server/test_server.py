"""The server with many, slow, disconnecting or malformed clients, and with an engine that fails."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.backends.batch import StepOutput
from kogtune.server import access, running
from kogtune.server.errors import ApiError
from kogtune.server.openai.requests import ChatBody, CompletionBody
from tests.support.markers import slow_case
from tests.support.servers import Crowd, Script, chunks_of, in_a_process, in_a_thread, until

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
SHORT = {"prompt": "Hello", "max_tokens": 3}
ENDLESS = {"prompt": "Hello", "max_tokens": 10**6}


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with in_a_thread(model("talker"), tmp_path_factory.mktemp("store") / "store.duckdb", dtype="float32") as served:
        yield served


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        ({}, "messages: Field required"),
        ({"messages": []}, "messages:"),
        ({"messages": [{"role": "user", "contents": "Hello"}]}, "content is required"),
        ({"messages": [{"role": "assistant", "content": "", "prefix": True}]}, "prefix"),
        ({"messages": [{"role": "assistant", "reasoning_content": "\ud800"}]}, "not valid Unicode"),
        ({"messages": [{"role": "wizard"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "parts of type 'image_url'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "only parts like"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "chat template"),
        *((HELLO | {name: value}, name) for name, value in [("max_tokens", 0), ("max_tokens", "2"), ("seed", 0.5)]),
        *((HELLO | {name: value}, name) for name, value in [("temperature", float("nan")), ("min_p", 2), ("n", 129)]),
        *((HELLO | {name: value}, name) for name, value in [("top_logprobs", 1), ("echo", True), ("best_of", 2)]),
        (HELLO | {"stop": ["a"] * 17}, "at most 16"),
        (HELLO | {"stop": "a" * 257}, "at most 256"),
        *((HELLO | {"logit_bias": bias}, "logit_bias") for bias in ({"a": 1}, {"1": 101}, {"9999999": 1}, [1])),
        (HELLO | {"stop_token_ids": [-1]}, "stop_token_ids"),
        (HELLO | {"min_tokens": 3}, "min_tokens"),
        (HELLO | {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (HELLO | {"add_generation_prompt": False}, "add_generation_prompt"),
        (HELLO | {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        (HELLO | {"guided_json": {}}, "guided_json: this isn't implemented"),
        (HELLO | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "--chat-template"),
        (HELLO | {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "no tool named 'f'"),
        (HELLO | {"tool_choice": "required"}, "tool_choice"),
        (HELLO | {"reasoning_effort": "some"}, "reasoning_effort"),
        ({"messages": [{"role": "user", "content": "1" * 3000}]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": "1" * 300_000}]}, "prompt is too long"),
        (HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_with_its_cause(served, body, cause):
    status, answer = served.ask(body, CHAT)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert cause in answer["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [
        *({"prompt": it} for it in (["a", 1], ["a", ""], [True], HELLO["messages"], "", [], ["a"] * 129)),
        *({"logprobs": it} for it in (21, True)),
        {"max_tokens": 0},
        {"n": 65, "prompt": ["a", "b"]},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_bad_completion_is_refused(served, change):
    status, answer = served.ask(SHORT | change)
    assert status == 400
    assert next(iter(change)) in answer["error"]["message"]


WORDS = st.sampled_from(["role", "user", "tool", "content", "type", "text", "function", "name", "tool_calls", "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.parametrize(("kind", "usual"), [(ChatBody, HELLO), (CompletionBody, SHORT)], ids=["chat", "completion"])
@given(data=st.data())
def test_any_json_is_a_request_or_a_refusal(served, kind, usual, data):
    changes = data.draw(st.dictionaries(st.sampled_from([*kind.model_fields, "echo", "\ud800"]), VALUES, max_size=2))
    try:
        request = served.engine.inputs.choices(kind.parse(json.dumps(usual | changes).encode()))[0].request
    except ApiError as error:
        assert error.response().status_code in (400, 404)
    else:
        assert 0 < len(request.prompt) < request.context <= served.engine.core.target.placement.max_context


def test_neutral_fields_are_accepted_in_any_encoding(served):
    expected = served.text(SHORT)
    body = SHORT | {
        "prompt": ["Hello"],
        "max_tokens": 3.0,
        "n": 1,
        "frequency_penalty": 0.0,
        "stop": None,
        "user": "me",
        "logit_bias": {},
    }
    for encoding in ("utf-8-sig", "utf-16"):
        assert served.ask(json.dumps(body).encode(encoding))[1]["choices"][0]["text"] == expected


def test_fields_that_chat_clients_send_by_default_change_nothing(served):
    neutral = {"reasoning_effort": "none", "verbosity": "medium", "function_call": "none", "logprobs": False}
    neutral |= {"response_format": {"type": "text"}, "store": False, "modalities": ["text"], "tools": []}
    assert served.ask(HELLO | neutral, CHAT)[1]["choices"] == served.ask(HELLO, CHAT)[1]["choices"]


def test_a_past_refusal_is_read_as_text():
    message = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert ChatBody.parse(json.dumps({"messages": [message]}).encode()).prompts[0].messages[0]["content"] == "No."


def test_every_bad_field_is_named_at_once(served):
    bad = {"n": 0, "best_of": 2, "top_p": 2, "temperature": -1, "max_tokens": 0}
    message = served.ask(bad | {"messages": [{"role": "wizard"}, {"role": "user"}]}, CHAT)[1]["error"]["message"]
    assert all(name in message for name in (*bad, "messages[0].role", "messages[1]"))


@pytest.mark.parametrize(("depth", "status"), [(128, 200), (129, 400), (900, 400)])
def test_nesting_has_a_limit(served, depth, status):
    body = json.dumps(SHORT)[:-1] + ', "metadata": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    found, answer = served.ask(body.encode())
    assert found == status
    assert status == 200 or "nested more than 128 deep" in answer["error"]["message"]


def test_with_include_usage_every_chunk_has_a_usage_key(served):
    *earlier, last = served.ask(SHORT | {"stream": True, "stream_options": {"include_usage": True}})[1]
    assert ({chunk["usage"] for chunk in earlier}, last["usage"]["completion_tokens"]) == ({None}, 3)


def test_each_kind_of_token_has_a_counter_of_its_own(served):
    def counts():
        return [served.metric(f"kogtune_{kind}_tokens_total") for kind in ("prompt", "cached", "reply")]

    before = counts()
    for _ in range(2):
        served.text({"prompt": [9, 8, 7, 6], "max_tokens": 1})
    served.until_admitted(0)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [8, 3, 2]


def test_a_stop_string_may_be_a_special_token(served, monkeypatch):
    Script(served, monkeypatch, "one<|im_start|>two")
    assert (served.text(ENDLESS), served.text(ENDLESS | {"stop": "<|im_start|>"})) == ("onetwo", "one")


def test_unknown_routes_get_an_error_in_openais_format(served):
    assert [served.ask(None, path)[0] for path in ("/v1/embeddings", CHAT, "/v1/models/other")] == [404, 405, 404]
    assert "/docs" in served.ask(None, "/docs")[1]["error"]["message"]


def test_a_body_that_is_too_large_or_too_late_is_refused(served, monkeypatch):
    with served.sending(b"", headers={"Content-Length": 10**12}) as connection:  # the body never comes
        assert connection.getresponse().status == 413
    assert served.ask(iter([b" " * 100_000] * 20))[0] == 413  # with no Content-Length
    monkeypatch.setattr(access, "UPLOAD_TIMEOUT_S", 0.05)
    assert served.ask(b"{", headers={"Content-Length": 10})[0] == 408


def test_with_no_key_other_sites_pages_are_refused(served):
    own = served.url.removeprefix("http://")

    def status(origin, host=own):
        return served.ask(SHORT, headers={"Origin": origin, "Host": host})[0]

    assert (
        status(served.url) == status("http://localhost:9", "localhost:9") == status("http://[::1]:9", "[::1]:9") == 200
    )
    assert status("http://site.test") == status("null") == status("http://site.test:9", "site.test:9") == 403


def test_a_stop_string_that_straddles_tokens_ends_the_kernel(served, monkeypatch):
    script = Script(served, monkeypatch, "안녕 👩‍🔬 하세요" + " more" * 99)
    for stream in (False, True):
        assert served.text(ENDLESS | {"stop": ["🔬 하", "세요"], "stream": stream}) == "안녕 👩‍"
    assert script.made < 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_kernel(served, monkeypatch, stream):
    script, before = (
        Script(served, monkeypatch, "word " * 99, free=2),
        served.metric("kogtune_requests_total", outcome="cancelled"),
    )
    with served.sending(ENDLESS | {"stream": stream}):
        until(lambda: script.made == 2)
    served.until_admitted(0)
    script.let_go.set()
    assert script.ended.wait(60)
    assert script.made <= 3
    assert served.metric("kogtune_requests_total", outcome="cancelled") == before + 1


def test_a_client_that_never_reads_blocks_no_other_and_loses_nothing(served, monkeypatch):
    monkeypatch.setattr(served.engine.inputs, "names", ["x" * 8000])  # every chunk has it, so the sockets' buffers fill
    script = Script(served, monkeypatch, "word " * 1500)
    with served.sending(ENDLESS | {"stream": True}) as slow_reader:
        assert script.ended.wait(60)
        assert served.text(SHORT) == "word word word"
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks_of(slow_reader.getresponse())) == script.text


def test_the_queue_is_bounded_and_in_order_and_a_disconnect_frees_a_place(model, db, monkeypatch):
    with in_a_thread(model("talker"), db, queue=2, max_batch=1) as served, ThreadPoolExecutor(3) as pool:
        script = Script(served, monkeypatch, "fine", free=0)

        def join(prompt, admitted):
            answer = pool.submit(served.text, {"prompt": prompt})
            served.until_admitted(admitted)
            return answer

        answers = [join("first", 1), join("second", 2)]
        with served.sending({"prompt": "leaver"}):
            served.until_admitted(3)
            with served.sending(SHORT) as connection, connection.getresponse() as response:
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
                assert json.load(response)["error"]["code"] == "queue_full"
        served.until_admitted(2)
        answers.append(join("third", 3))
        script.let_go.set()
        assert [answer.result() for answer in answers] == ["fine"] * 3
        assert script.prompts == ["first", "second", "third"]
        assert served.metric("kogtune_requests_total", outcome="queue_full") == 1
        assert served.metric("kogtune_tokens_total", kind="reply") == 6


def test_health_reports_a_fault_until_the_engine_works_again(served, monkeypatch):
    def fail(batch):
        yield from [[StepOutput(0, 5000)]] * (batch[0].sampler.max_tokens > 3)
        raise RuntimeError("CUDA error: an illegal memory access")

    assert served.ask(None, "/health") == (200, {"status": "ok"})
    with monkeypatch.context() as patch:
        patch.setattr(served.engine.core.backend, "run", fail)
        status, answer = served.ask(SHORT | {"stream": True})
        assert (status, answer["error"]["code"]) == (500, "engine_fault")
        _, (first, last) = served.ask(ENDLESS | {"stream": True})
        assert first["choices"][0]["text"]
        assert last["error"]["type"] == "server_error"
        assert served.ask(None, "/health") == (
            503,
            {"status": "faulted", "reason": "CUDA error: an illegal memory access"},
        )
        assert served.metric("kogtune_healthy") == 0
    until(lambda: served.ask(None, "/health")[0] == 200)


def test_a_fault_counts_even_if_its_client_has_left(model, db, monkeypatch):
    with in_a_thread(model("talker"), db) as served:
        script = Script(served, monkeypatch, "one two", free=1)
        with served.sending(SHORT):
            until(lambda: script.made)
        served.until_admitted(0)
        script.made = None  # its next step raises
        script.let_go.set()
        until(lambda: served.ask(None, "/health")[0] == 503)


def test_a_shutdown_sends_an_error_to_running_and_queued_requests(model, db, monkeypatch, capfd):
    with ThreadPoolExecutor(2) as pool:
        with in_a_thread(model("talker"), db, drain_s=0.05) as served:
            script = Script(served, monkeypatch, "one two", free=1)
            first = pool.submit(served.ask, SHORT | {"stream": True})
            until(lambda: script.made)
            second = pool.submit(served.ask, SHORT)
            served.until_admitted(2)
            second.add_done_callback(lambda _: script.let_go.set())
        assert second.result()[0] == 503
        assert first.result()[1][-1] == second.result()[1]
    assert "Traceback" not in capfd.readouterr().err


POISONS_ITS_GPU = """
import torch
from kogtune.engine.backends.monokernel import MonokernelBackend as Backend
usual = Backend.prefill
Backend.prefill = lambda self, run: usual(self, run._replace(token_ids=[10**9 if it == 13 else it for it in run[0]]))
"""


@pytest.mark.gpu
def test_health_reports_a_real_fault_on_the_gpu(model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(POISONS_ITS_GPU)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with in_a_process(model("tiny")) as served:
        assert [served.ask({"prompt": [token, 1]})[0] for token in (12, 13, 12)] == [200, 500, 500]
        status, answer = served.ask(None, "/health")
        assert status == 503
        assert "CUDA" in answer["reason"]


def test_another_cache_key_shares_nothing(served):
    def cached(key):
        answer = served.ask({"prompt": [1, 2, 3, 4], "max_tokens": 1, "prompt_cache_key": key})[1]
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("a", "a", "b", None, None, "a")] == [0, 3, 0, 0, 3, 3]


@pytest.mark.parametrize("requests", [40, slow_case(160)])
def test_among_many_clients_each_good_request_gets_the_answer_that_it_would_alone(served, requests):
    prompts = [f"The same opening. {'and more ' * (number % 4)}{number}" for number in range(12)]
    bodies = [
        {"prompt": it, "max_tokens": 5, "temperature": at % 2, "top_k": 9, "seed": at} for at, it in enumerate(prompts)
    ]
    assert len(Crowd(served, bodies).run(range(requests))) == 6
    served.until_admitted(0)
    assert served.ask(None, "/health")[0] == 200


def test_a_taken_port_or_an_empty_key_is_refused_before_the_model_loads(model, refused, kogtune):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refused("serve", model("tiny"), "--port", taken.getsockname()[1])
    assert kogtune("serve", model("tiny"), "--api-key", " ").exit_code == 2


def test_the_startup_line_names_a_quantised_format(model, kogtune, kogtune_json, monkeypatch):
    monkeypatch.setattr(running.Server, "run_on", lambda _server, _bound, announce: announce())
    monkeypatch.setattr("sys.setswitchinterval", lambda _seconds: None)
    command = "serve", model("talker"), "--device", "cpu", "--quantize", "fp8", "--port", 0, "--name", "it"
    assert kogtune(*command).stdout.startswith("Serving it (fp8-row-bf16) at http://127.0.0.1:")
    assert kogtune_json(*command)["quantization"] == "fp8-row-bf16"
