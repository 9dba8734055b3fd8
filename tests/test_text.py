import shutil

import pytest
from checkpoints import smollm2_folder
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from kogtune import Engine, KogtuneError
from kogtune.engine.checkpoint import Checkpoint
from kogtune.engine.text import ByteTokenizer, PretrainedTokenizer, TextStream

HELLO = [{"role": "user", "content": "a b"}]
TEXT = st.text(st.sampled_from("ab .\n안녕하세요é😀👩‍🔬漢"), max_size=20)


def sentencepiece(template=None):
    """As Llama 2's: it adds a BOS, drops a leading space, and spells rare characters in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    return PretrainedTokenizer(LlamaTokenizer(vocab, merges, add_bos_token=True, chat_template=template))


@pytest.fixture(scope="module", params=["bytes", "byte-level", "sentencepiece"])
def tokenizer(request):
    if request.param == "byte-level":
        return Checkpoint(smollm2_folder()).load_tokenizer()
    return ByteTokenizer() if request.param == "bytes" else sentencepiece()


def streamed(tokenizer, token_ids, context=()):
    stream = TextStream(tokenizer, context)
    return [*map(stream.push, token_ids), stream.flush()]


@given(TEXT)
def test_streamed_text_is_whole_and_never_splits_a_character(tokenizer, text):
    ids = tokenizer.encode(text)
    pieces = streamed(tokenizer, ids)
    assert "".join(pieces) == tokenizer.decode(ids)
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(pieces)
    assert pieces[-1] == ""  # nothing whole was held back


@given(st.binary(max_size=30))
def test_any_bytes_stream_as_they_decode(data):
    assert "".join(streamed(ByteTokenizer(), data)) == data.decode(errors="replace")


@given(TEXT, TEXT, st.integers(1, 8))
def test_a_continuation_is_the_text_after_its_prompt(tokenizer, prompt, rest, context):
    ids, whole = tokenizer.encode("a" + prompt + "."), tokenizer.encode("a" + prompt + ". " + rest)
    if whole[: len(ids)] == ids:
        assert "".join(streamed(tokenizer, whole[len(ids) :], ids[-context:])) == " " + rest


@pytest.mark.parametrize("context", range(1, 9))
def test_a_context_that_starts_inside_a_character(context):
    tokenizer = sentencepiece()
    prompt, whole = tokenizer.encode("a 鸚鵡螺"), tokenizer.encode("a 鸚鵡螺\n鸚 a")
    assert "".join(streamed(tokenizer, whole[len(prompt) :], prompt[-context:])) == "\n鸚 a"


@pytest.fixture(scope="module")
def chat_tokenizers():
    template = "{% for it in messages %}{{ it.content }}{{ eos_token }}{% endfor %} a"
    return sentencepiece(template), Checkpoint(smollm2_folder()).load_tokenizer()


@given(st.lists(TEXT | st.sampled_from(["</s>", " <|im_end|> ", "<|im_"]), min_size=1, max_size=4))
def test_a_chat_is_tokenized_as_a_whole_would_be_but_only_its_new_turns(chat_tokenizers, contents):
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


def test_templates_that_are_absent_or_refuse():
    with pytest.raises(KogtuneError, match="no chat template"):
        sentencepiece().encode_chat(HELLO)
    with pytest.raises(KogtuneError, match="roles must alternate"):
        sentencepiece("{{ raise_exception('roles must alternate') }}").encode_chat(HELLO)


def test_tokenizer_files_with_a_bom_and_crlf(tmp_path):
    folder = shutil.copytree(smollm2_folder(), tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    clean, saved = (Checkpoint(str(path)).load_tokenizer() for path in (smollm2_folder(), folder))
    assert saved.encode_chat(HELLO) == clean.encode_chat(HELLO)


def test_text_far_past_the_context_is_refused_from_its_first_slice(model, monkeypatch):
    engine, lengths = Engine(model("talker"), "cpu"), []
    encode = engine._target.tokenizer.encode
    monkeypatch.setattr(engine._target.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(KogtuneError, match="120,000 characters doesn't fit"):
        engine.generate("1 " * 60_000)
    assert lengths == [65536]


def test_a_folder_with_no_tokenizer_takes_only_ids(model):
    engine = Engine(model("tiny"))
    assert engine.generate([1, 2], 3).text == ""
    with pytest.raises(KogtuneError, match="no tokenizer"):
        engine.generate("hello")
