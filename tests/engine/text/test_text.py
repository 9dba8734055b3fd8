"""Tests of tokenizers, chat templates and incremental detokenization."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import LlamaTokenizer

from kogtune import Engine, KogtuneError
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.text.detokenizer import Detokenizer
from kogtune.engine.text.pretrained import PretrainedTokenizer
from kogtune.engine.text.tokenizer import ByteTokenizer
from tests.support.checkpoints import smollm2_folder

HELLO = [{"role": "user", "content": "a b"}]
TEXT = st.text(st.sampled_from("ab .\n안녕하세요é😀👩‍🔬漢"), max_size=20)


def sentencepiece(template=None):
    """Build a tokenizer like Llama 2's: it adds a BOS, drops a leading space, and spells rare characters in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    return PretrainedTokenizer(LlamaTokenizer(vocab, merges, add_bos_token=True, chat_template=template))


@pytest.fixture(scope="module", params=["bytes", "byte-level", "sentencepiece"])
def tokenizer(request):
    if request.param == "byte-level":
        return Checkpoint(smollm2_folder()).load_tokenizer()
    return ByteTokenizer() if request.param == "bytes" else sentencepiece()


def streamed(tokenizer, token_ids, context=()):
    stream = Detokenizer(tokenizer, context)
    return [*map(stream.push, token_ids), stream.flush()]


def decoded(tokenizer, token_ids):
    if isinstance(tokenizer, ByteTokenizer):
        return bytes(token_ids).decode(errors="replace")
    return tokenizer._tokenizer.decode(token_ids, skip_special_tokens=True)


@given(TEXT)
def test_streamed_text_is_whole_and_never_splits_a_character(tokenizer, text):
    ids = tokenizer.encode(text)
    pieces = streamed(tokenizer, ids)
    assert "".join(pieces) == decoded(tokenizer, ids)
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(pieces)
    assert pieces[-1] == ""  # no complete character was held back


@given(st.binary(max_size=30))
def test_streaming_any_bytes_matches_decoding_them_at_once(data):
    assert "".join(streamed(ByteTokenizer(), data)) == data.decode(errors="replace")


@pytest.fixture(scope="module")
def byte_level():
    return Checkpoint(smollm2_folder()).load_tokenizer()


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=30))
def test_streaming_any_byte_level_tokens_matches_decoding_them_at_once(byte_level, ids):
    assert "".join(streamed(byte_level, ids)) == decoded(byte_level, ids)


@pytest.mark.parametrize("unit", ["\N{REPLACEMENT CHARACTER}", "😀", "</s><|im_end|>"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_long_run_of_awkward_tokens_is_never_decoded_again_or_held_back(tokenizer, unit, is_cut, monkeypatch):
    ids = tokenizer.encode(unit)
    ids = (ids[:-1] or ids if is_cut else ids) * 500
    asked, token_bytes = [], tokenizer.token_bytes
    monkeypatch.setattr(tokenizer, "token_bytes", lambda *token: asked.append(token) or token_bytes(*token))
    pieces = streamed(tokenizer, ids)
    assert len(asked) <= len(ids)
    assert max(map(len, pieces)) <= 16


def test_an_id_past_the_vocabulary_has_no_text(byte_level):
    assert streamed(byte_level, [10**6, *byte_level.encode("a")]) == ["", "a", ""]


@given(TEXT, TEXT, st.integers(1, 8))
def test_a_continuation_is_the_text_after_its_prompt(tokenizer, prompt, rest, context):
    ids, whole = tokenizer.encode("a" + prompt + "."), tokenizer.encode("a" + prompt + ". " + rest)
    if whole[: len(ids)] == ids:
        assert "".join(streamed(tokenizer, whole[len(ids) :], ids[-context:])) == " " + rest


@pytest.mark.parametrize("context", range(1, 9))
def test_a_context_may_start_inside_a_character(context):
    tokenizer = sentencepiece()
    prompt, whole = tokenizer.encode("a 鸚鵡螺"), tokenizer.encode("a 鸚鵡螺\n鸚 a")
    assert "".join(streamed(tokenizer, whole[len(prompt) :], prompt[-context:])) == "\n鸚 a"


@pytest.fixture(scope="module")
def chat_tokenizers():
    template = "{% for it in messages %}{{ it.content }}{{ eos_token }}{% endfor %} a"
    return sentencepiece(template), Checkpoint(smollm2_folder()).load_tokenizer()


@given(st.lists(TEXT | st.sampled_from(["</s>", " <|im_end|> ", "<|im_"]), min_size=1, max_size=4))
def test_a_chat_matches_transformers_and_only_its_new_turns_are_tokenized(chat_tokenizers, contents):
    messages = [{"role": "user", "content": content} for content in contents]
    for tokenizer in chat_tokenizers:
        expected = tokenizer._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode_chat(messages) == expected
        with pytest.MonkeyPatch.context() as patch:
            encoded = []
            patch.setattr(tokenizer, "_encode_turn", lambda text, encoded=encoded: encoded.append(text) or [])
            tokenizer.encode_chat([*messages, {"role": "user", "content": "NEW"}])
        assert ["NEW" in text for text in encoded if text] == [True]


def test_the_bos_is_never_doubled():
    tokenizer = sentencepiece("{{ bos_token }}{{ messages[0].content }}")
    for ids in (tokenizer.encode("a b"), tokenizer.encode("<s>a b"), tokenizer.encode_chat(HELLO)):
        assert ids[0] == 1
        assert ids.count(1) == 1


def test_a_chat_template_that_is_missing_or_raises_gives_an_error():
    with pytest.raises(KogtuneError, match="no chat template"):
        sentencepiece().encode_chat(HELLO)
    with pytest.raises(KogtuneError, match="roles must alternate"):
        sentencepiece("{{ raise_exception('roles must alternate') }}").encode_chat(HELLO)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(smollm2_folder(), tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))


def with_settings(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return Checkpoint(str(folder)).load_tokenizer()


def test_a_byte_level_tokenizer_mislabelled_as_llama_keeps_its_spaces(folder, byte_level):
    tokenizer, text = with_settings(folder, tokenizer_class="LlamaTokenizerFast"), "Hello there,\n  world"
    assert tokenizer.encode(text) == byte_level.encode(text)
    assert "".join(streamed(tokenizer, tokenizer.encode(text))) == text


def test_a_tokenizer_flag_in_quotes_is_read_as_a_bool(folder, byte_level):
    assert with_settings(folder, add_prefix_space="false").encode("Hi") == byte_level.encode("Hi")
    assert with_settings(folder, add_prefix_space="true").encode("Hi") == byte_level.encode(" Hi")
    with pytest.raises(KogtuneError, match="add_prefix_space"):
        with_settings(folder, add_prefix_space="perhaps")


def test_a_checkpoint_with_only_a_sentencepiece_model_runs(edited):
    folder, lines = edited("mini-llama2"), ["the cat sat on the mat", "a dog ran to the big red barn"] * 9
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=40, model_type="bpe", minloglevel=2
        )
    expected = SentencePieceProcessor(str(folder / "tokenizer.model")).encode("the cat ran")
    engine = Engine(folder, "cpu")
    assert engine._core.target.tokenizer.encode("the cat ran")[-len(expected) :] == expected
    assert len(engine.generate("the cat ran", 1).token_ids) == 1


def test_tokenizer_files_with_a_bom_and_crlf_load(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    clean, saved = (Checkpoint(str(path)).load_tokenizer() for path in (smollm2_folder(), folder))
    assert saved.encode_chat(HELLO) == clean.encode_chat(HELLO)


def test_a_huge_prompt_is_refused_after_tokenizing_only_its_start(model, monkeypatch):
    engine, lengths = Engine(model("talker"), "cpu"), []
    encode = engine._core.target.tokenizer.encode
    monkeypatch.setattr(engine._core.target.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(KogtuneError, match="120,000 characters doesn't fit"):
        engine.generate("1 " * 60_000)
    assert lengths == [65536]


def test_a_folder_with_no_tokenizer_takes_only_ids(model):
    engine = Engine(model("tiny"))
    assert engine.generate([1, 2], 3).text == ""
    with pytest.raises(KogtuneError, match="no tokenizer"):
        engine.generate("hello")
