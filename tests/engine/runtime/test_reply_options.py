"""Schemas, stop strings, log-probabilities and chat templates, through `Engine` and `kogtune generate`."""

import json
import shutil

import jsonschema
import pydantic
import pytest
from transformers import LlamaTokenizer

from kogtune import Engine, KogtuneError
from kogtune.engine.loader import shapes
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.runtime.request import make_request
from kogtune.engine.runtime.stream import Stream
from kogtune.engine.sampling.params import SamplingParams
from kogtune.engine.structured.constraints import Constraint
from tests.support.checkpoints import build, sized, smollm2_folder

CHAT = [{"role": "user", "content": "a b"}]
TEMPLATE = "{% for it in messages %}[{{ it.role }}]{{ it.content }}</s>{% endfor %}{{ 'b' if add_generation_prompt }}"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random model with a SentencePiece tokenizer and tags for thoughts, which opens none unless it is told."""
    path = tmp_path_factory.mktemp("thinker")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab, [("▁", "a"), ("▁", "b")], chat_template=TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(path)
    return build(path, sized("llama", 32, 48, 2, 1, vocab=len(tokenizer) + 3, num_hidden_layers=1))


OPENING, CLOSING, END, SPACE_A = 264, 265, 2, 262
NO_THOUGHTS = {OPENING: -100}


@pytest.fixture(scope="module")
def engine(folder, tmp_path_factory):
    return Engine(folder, "cpu", max_batch=2, db=tmp_path_factory.mktemp("store") / "store.duckdb")


@pytest.fixture
def small_shape(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "small", sized("llama", 32, 48, 2, 1, vocab=2000, num_hidden_layers=1))
    return "shape:small"


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_to_a_schema_is_valid_and_ends_by_itself(engine, seed):
    for reply in engine.generate_many([CHAT, "a"], 100, 1.0, seed, schema=SCHEMA, logit_bias=NO_THOUGHTS):
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert (reply.finish_reason, reply.token_ids[-1], reply.reasoning) == ("stop", END, None)


@pytest.mark.parametrize("prompt", [CHAT, "a<think>"], ids=["may open", "open"])
def test_thoughts_before_a_typed_answer_come_apart_from_its_text(engine, prompt):
    class Answer(pydantic.BaseModel):
        sure: bool

    stream = engine.stream(prompt, 300, 1.0, 1, schema=Answer, logit_bias={OPENING: 100, CLOSING: 2, SPACE_A: 4})
    pieces, reply = list(stream), stream.reply()
    Answer.model_validate_json(reply.text)
    assert "".join(pieces) == reply.text and "a" in reply.reasoning and CLOSING in reply.token_ids


def test_a_constrained_reply_keeps_the_space_that_sentencepiece_drops(engine):
    params = SamplingParams(0, logit_bias=NO_THOUGHTS | {SPACE_A: 100})
    request = make_request(engine._core.target, CHAT, 9, params, constraint=Constraint.choice([" a"]))
    assert Stream(engine._core, request).reply().text == " a"


def test_a_shape_ends_a_constrained_reply_and_no_other(small_shape):
    engine = Engine(small_shape, "cpu")
    free = engine.generate("Hi", 3, logit_bias={1999: 100})
    assert (free.finish_reason, free.text) == ("length", bytes([1999 % 256] * 3).decode(errors="replace"))
    assert "grammars" not in vars(engine._core.target.source)
    typed = engine.generate("Hi", 100, 1.0, 0, schema=SCHEMA)
    jsonschema.validate(json.loads(typed.text), SCHEMA)
    assert typed.finish_reason == "stop" and max(typed.token_ids[:-1]) > 255


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": SCHEMA, "ignore_end": True}, "ignore_end"),
        ({"schema": SCHEMA, "stop_token_ids": [SPACE_A]}, "stop_token_ids"),
        ({"schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"stop": [1]}, "stop must be"),
        ({"continue_final_message": True}, "needs a list of messages"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(engine, options, cause):
    with pytest.raises(KogtuneError, match=cause):
        engine.generate("a", **options)


def test_a_schema_needs_a_tokenizer_and_an_end_token(model, folder, tmp_path):
    with pytest.raises(KogtuneError, match="has no tokenizer"):
        Engine(model("tiny"), "cpu").generate([1], schema=SCHEMA)
    source = Checkpoint(str(folder))
    source.end_tokens = frozenset()
    source.grammars.warm_up()
    with pytest.raises(KogtuneError, match="names no end token"):
        source.grammars.compile(Constraint.json_object())


@pytest.mark.parametrize("method", ["generate", "generate_many", "stream"])
@pytest.mark.parametrize("keyword", ["shema", "prompt_logprobs"])
def test_an_unknown_keyword_is_an_error(engine, method, keyword):
    with pytest.raises(TypeError, match=keyword):
        getattr(engine, method)([[1]], **{keyword: 1})


def test_a_stop_string_cuts_the_text_and_ends_the_request(engine):
    options = {"temperature": 1.0, "seed": 3, "logit_bias": dict.fromkeys(range(100, 126), 30), "logprobs": 0}
    whole = engine.generate("a", 20, **options).text
    stop = whole[8:11]
    stream = engine.stream("a", 8000, stop=[stop, "never"], **options)
    pieces = list(stream)
    for reply in (stream.reply(), *engine.generate_many(["a"], 8000, stop=stop, **options)):
        assert (reply.text, reply.finish_reason) == (whole[:8], "stop")
        assert len(reply.token_ids) == len(reply.logprobs) == len(pieces) == 11
    assert "".join(pieces) == whole[:8]
    assert engine.generate("a", 10, stop=stop, **options).text == whole[:10]  # what was held back isn't lost


def test_logprobs_are_the_models_own(engine):
    reply = engine.generate([1, 9], 3, logprobs=2, ignore_end=True)
    exact = engine.logits([1, 9, *reply.token_ids])[1:-1].log_softmax(1)
    assert [it.id for it in reply.logprobs] == reply.token_ids == [it.top[0][0] for it in reply.logprobs]
    assert [it.top[1][1] for it in reply.logprobs] == pytest.approx(exact.topk(2).values[:, 1].tolist(), abs=0.02)
    assert engine.generate([1], 1).logprobs is None
    assert engine.detokenize([SPACE_A, END]) == " a</s>"


def test_a_complete_value_ends_the_reply_before_min_tokens(engine):
    reply = engine.generate("a", 30, schema={"const": True}, min_tokens=20)
    assert (reply.text, reply.finish_reason) == ("true", "stop")


def test_min_tokens_and_stop_token_ids_reach_the_sampler(engine):
    reply = engine.generate("a", 9, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=2)
    assert (len(reply.token_ids), reply.token_ids[-1], reply.finish_reason) == (3, 7, "stop")


def test_a_final_message_is_continued_with_its_space(engine):
    chat = [*CHAT, {"role": "assistant", "content": "b"}]
    target, options = engine._core.target, {"continue_final_message": True}
    request = make_request(target, chat, 1, SamplingParams(), **options)
    assert target.tokenizer.spell(request.prompt).endswith("[assistant]b")
    assert engine.generate(chat, 1, logit_bias={SPACE_A: 100}, **options).text == " a"
    assert engine.generate(chat, 1, logit_bias={SPACE_A: 100}).text == "a"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_chat_template_replaces_the_checkpoints_own_for_tools_too(folder, small_shape, tmp_path, encoding):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates" / "tool_use.jinja").write_text("own")
    (file := tmp_path / "mine.jinja").write_text(mine := "<{{ messages[0].content }}\n>", encoding, newline="\r\n")
    for name in (copy, small_shape):
        tokenizer = resolve(Options(name, "cpu", chat_template=file)).tokenizer
        assert tokenizer.tool_template == mine
        assert tokenizer.spell(tokenizer.encode_chat(CHAT, tools=[])).lstrip() == "<a b\n>"
    assert Engine(small_shape, "cpu", chat_template=file)._core.target.tokenizer.tool_template == mine


@pytest.mark.parametrize(
    ("flag", "name", "content", "cause"),
    [
        ("--chat-template", "a.jinja", None, "No such file"),
        ("--chat-template", "a.jinja", b"\n{% for it in messages %}", "error on line 2"),
        ("--chat-template", "a.jinja", b"", "doesn't write the `content`"),
        ("--chat-template", "a.jinja", b"{{ nothing.here }}", "fails on a simple chat"),
        ("--chat-template", "a.jinja", "é".encode("utf-16"), "save it as UTF-8"),
        ("--chat-template", "tokenizer_config.json", b"{}", "is JSON"),
        ("--schema", "a.json", b"{,}", "a.json as JSON"),
        ("--schema", "a.json", b'{"type": "strin"}', "Invalid type: strin"),
    ],
)
def test_a_bad_file_is_refused_before_the_weights_load(refused, folder, tmp_path, flag, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert cause in refused("generate", folder, "a", "--device", "cpu", flag, tmp_path / name)


def test_the_command_takes_a_schema_and_the_sampling_options(kogtune, kogtune_json, small_shape, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-16")
    command = "generate", small_shape, "Hi", "--device", "cpu"
    printed = kogtune(*command, "--schema", file).stdout
    jsonschema.validate(json.loads(printed), SCHEMA)
    assert (
        kogtune(*command, "--schema", file, "--stop", "x" * 9, "--stop", "age").stdout == printed.split("age")[0] + "\n"
    )
    assert "raise --max-tokens" in kogtune(*command, "--schema", file, "--max-tokens", 2).stderr

    plain = kogtune_json(*command, "--max-tokens", 12, "--logprobs", 2, "--min-tokens", 1)
    assert [(it["id"], len(it["top"])) for it in plain["logprobs"]] == [(token, 2) for token in plain["token_ids"]]
    for flag, value in {"--presence-penalty": -2, "--frequency-penalty": -2, "--repetition-penalty": 0.01}.items():
        assert kogtune_json(*command, "--max-tokens", 12, flag, value)["token_ids"] != plain["token_ids"]


@pytest.mark.slow
def test_a_real_model_fills_in_a_schema():
    chat = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
    assert json.loads(Engine(smollm2_folder(), "cpu").generate(chat, schema=SCHEMA).text) == {"name": "Ada", "age": 36}
