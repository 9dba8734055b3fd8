"""vLLM's `/tokenize` and `/detokenize`."""

from typing import Any, ClassVar

from pydantic import Field

from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.server.body import Body, load_object
from kogtune.server.errors import ApiError
from kogtune.server.events import ParsedRequest
from kogtune.server.input_processor import InputProcessor
from kogtune.server.openai.conversation import Conversation
from kogtune.server.openai.logprobs import token_text


class _TokenizeBody(Body):
    model: str | None = None
    return_token_strs: bool = False


class _TextBody(_TokenizeBody):
    prompt: str
    add_special_tokens: bool = True


class _ChatBody(_TokenizeBody, Conversation):
    unimplemented: ClassVar = {"add_special_tokens": (False,), "chat_template": (), "prompt": ()}


class _DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)


def tokenize(inputs: InputProcessor, content: bytes) -> dict[str, Any]:
    given, tokenizer = load_object(content), inputs.target.tokenizer
    body = _ChatBody.from_object(given) if "messages" in given else _TextBody.from_object(given)
    prompt = body.chat() if isinstance(body, _ChatBody) else body.prompt
    tokens = inputs.encode(ParsedRequest(model=body.model, prompts=[prompt]))
    if isinstance(body, _TextBody) and not body.add_special_tokens:
        tokens = _without_added(tokenizer, tokens, body.prompt)
    return {
        "count": len(tokens),
        "max_model_len": inputs.target.placement.max_context,
        "tokens": tokens,
        "token_strs": [token_text(tokenizer, token) for token in tokens] if body.return_token_strs else None,
    }


def detokenize(inputs: InputProcessor, content: bytes) -> dict[str, Any]:
    body, vocab = _DetokenizeBody.load(content), inputs.target.placement.spec.dims.vocab
    inputs.model_name(body.model)
    if (stray := next((token for token in body.tokens if not 0 <= token < vocab), None)) is not None:
        raise ApiError(400, f"tokens: token id {stray} is outside the vocabulary of {vocab:,}", "tokens")
    return {"prompt": inputs.decode(body.tokens)}


def _without_added(tokenizer: Tokenizer, tokens: list[int], text: str) -> list[int]:
    """Remove what the tokenizer puts around any text. It adds no BOS to a text that starts with one."""
    for added in tokenizer.encode(""):
        if tokens[:1] != [added]:
            tokens = tokens[:-1]
        elif not text.startswith(tokenizer.spell([added])):
            tokens = tokens[1:]
    return tokens
