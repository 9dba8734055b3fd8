"""The base of the renderers whose streams start, extend and end one block at a time."""

from abc import abstractmethod
from collections.abc import Sequence

from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.server.errors import ApiError
from kogtune.server.events import Delta, Event, Renderer, RequestOutput
from kogtune.server.parts import Arguments, Block, Call, CallEnd, CallStart, Text, Thought

Opening = Text | Thought | CallStart  # a block's first part


class BlockRenderer(Renderer):
    """Finds where blocks start and end. A whole reply is what its stream would add up to, so the two can't differ.

    Each abstract method but `_body` returns server-sent events.
    """

    def __init__(self) -> None:
        self._opening: Opening | None = None  # of the open block
        self._pieces: list[str] = []  # its text or arguments so far
        self._is_empty = True

    def whole(self, deltas: Sequence[Delta], outputs: Sequence[RequestOutput]) -> str:
        [output] = outputs
        for delta in deltas:
            self._push(delta)
        self._close_last(output)
        return self._body(output)

    def stream(self, event: Event) -> str:
        if isinstance(event, Delta):
            return self._push(event)
        if isinstance(event, RequestOutput):
            return self._close_last(event) + self._end(event)
        return self._fail(event) if isinstance(event, ApiError) else self._start()

    @abstractmethod
    def _start(self) -> str: ...

    @abstractmethod
    def _start_block(self, opening: Opening) -> str: ...

    @abstractmethod
    def _extend_block(self, text: str, logprobs: Sequence[TokenLogprobs]) -> str: ...

    @abstractmethod
    def _end_block(self, block: Block, is_complete: bool) -> str: ...

    @abstractmethod
    def _end(self, output: RequestOutput) -> str: ...

    @abstractmethod
    def _fail(self, error: ApiError) -> str: ...

    @abstractmethod
    def _body(self, output: RequestOutput) -> str:
        """Return the JSON of the whole reply, once its last block has ended."""

    def _push(self, delta: Delta) -> str:
        part = delta.part
        if isinstance(part, CallEnd):
            return self._close(part.is_complete)
        if isinstance(part, CallStart):
            return self._close() + self._open(part)
        events = ""
        if type(part) is not type(self._opening) and not isinstance(part, Arguments):
            events = self._close() + self._open(part)
        self._pieces.append(part.text)
        return events + self._extend_block(part.text, delta.logprobs)

    def _open(self, opening: Opening) -> str:
        self._opening, self._pieces, self._is_empty = opening, [], False
        return self._start_block(opening)

    def _close(self, is_complete: bool = True) -> str:
        opening, self._opening, text = self._opening, None, "".join(self._pieces)
        if isinstance(opening, CallStart):
            return self._end_block(Call(opening.id, opening.name, text, is_complete), is_complete)
        return self._end_block(type(opening)(text), is_complete) if opening else ""

    def _close_last(self, output: RequestOutput) -> str:
        events = self._open(Text("")) if self._is_empty else ""  # clients read the first block without checking
        return events + self._close(not is_cut_short(output))


def is_cut_short(output: RequestOutput) -> bool:
    return output.finish_reason not in ("stop", "tool_calls")
