"""Renders a request's events as a response, or as its stream, and stores the response."""

import json
import secrets
import time
from collections.abc import Sequence

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.server.blocks.json_text import JsonText, json_array, json_object
from kogtune.server.blocks.renderer import BlockRenderer, Opening, is_cut_short
from kogtune.server.errors import ApiError
from kogtune.server.events import Accepted, RequestOutput
from kogtune.server.parts import Block, Call, CallStart, Thought
from kogtune.server.responses.output import CallOutput, EventWriter, MessageOutput, OutputItem, ReasoningOutput
from kogtune.server.responses.requests import ResponsesRequest
from kogtune.server.responses.store import ResponseStore, StoredResponse


class ResponsesRenderer(BlockRenderer):
    _item: OutputItem  # the open one

    def __init__(self, store: ResponseStore, accepted: Accepted) -> None:
        super().__init__()
        assert isinstance(accepted.request, ResponsesRequest)
        self._store, self._accepted, self._request = store, accepted, accepted.request
        self._id, self._created_at = f"resp_{secrets.token_hex(16)}", int(time.time())
        self._writer, self._items_started = EventWriter(), 0
        self._output: list[JsonText] = []  # the items that have ended
        self._messages: dict[str, str] = {}  # the same, as the store keeps them

    def _start(self) -> str:
        response = self._response("in_progress")
        return "".join(self._writer.event(f"response.{it}", response=response) for it in ("created", "in_progress"))

    def _start_block(self, opening: Opening) -> str:
        if isinstance(opening, CallStart):
            self._item = CallOutput(self._writer, self._items_started, opening)
        elif isinstance(opening, Thought):
            self._item = ReasoningOutput(self._writer, self._items_started, self._request.packs_thoughts)
        else:
            self._item = MessageOutput(self._writer, self._items_started, self._accepted.tokenizer)
        self._items_started += 1
        return self._item.start()

    def _extend_block(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str:
        return self._item.extend(text, logprobs)

    def _end_block(self, block: Block, is_complete: bool) -> str:
        text = block.arguments if isinstance(block, Call) else block.text
        status = "completed" if is_complete else "incomplete"
        if is_complete or not isinstance(block, Call):  # frameworks run the output's calls whatever their status
            self._output.append(self._item.json(text, status))
            self._messages[self._item.id] = json.dumps(self._item.message(text))
        return self._item.end(text, status)

    def _end(self, output: RequestOutput) -> str:
        kind = "response.incomplete" if is_cut_short(output) else "response.completed"
        return self._writer.event(kind, response=self._body(output))

    def _fail(self, error: ApiError) -> str:
        """The protocol's fields are at the event's top level, but the openai client raises only on an `error`."""
        fields = {"code": error.code, "message": str(error), "param": error.param, **error.to_json()}
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        failed = self._response("failed", error=cause)
        return self._writer.event("error", **fields) + self._writer.event("response.failed", response=failed)

    def _body(self, output: RequestOutput) -> JsonText:
        usage = self._usage(output)
        if is_cut_short(output):
            body = self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            body = self._response("completed", usage=usage, completed_at=int(time.time()))
        if (given := self._request.input_to_store) is not None:
            self._store.add(StoredResponse(self._id, self._request.previous_id, body, given, self._messages))
        return body

    def _response(self, status: str, **outcome: object) -> JsonText:
        return json_object(
            id=self._id,
            object="response",
            created_at=self._created_at,
            model=self._accepted.model_name,
            status=status,
            output=json_array(self._output),
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")) | outcome,
            **self._request.echoed,
        )

    def _usage(self, output: RequestOutput) -> dict[str, object]:
        prompt, reply = self._accepted.prompt_tokens, len(output.reply.token_ids)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": output.reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": prompt + reply,
        }
