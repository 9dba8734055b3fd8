"""Keeps recent responses in memory, for `previous_response_id`, item references and `GET /v1/responses/ID`."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kogtune.server.blocks.history import Message
from kogtune.server.errors import ApiError

MAX_RESPONSES, MAX_BYTES = 10_000, 256 << 20
_BYTES_PER_ITEM = 256  # its id, and its entries in two dicts
NOT_STORED = "it was deleted or evicted, or had store set to false, or the server has restarted"


@dataclass(frozen=True)
class StoredResponse:
    """One turn of a chain, without the turns before it. All its text is JSON in ASCII, at one byte a character."""

    id: str
    previous_id: str | None
    body: str  # as the client received it
    input: str  # a list of messages
    output: Mapping[str, str]  # a message for each item's id

    @cached_property
    def size_bytes(self) -> int:
        return len(self.body) + len(self.input) + sum(len(it) + _BYTES_PER_ITEM for it in self.output.values())

    def messages(self) -> list[Message]:
        return [*json.loads(self.input), *map(json.loads, self.output.values())]


class ResponseStore:
    """Evicts the least recently used response. Any thread may use it.

    Using a response also uses its ancestors, and after it. So a chain is evicted from its newest end, and what remains
    of it can still be continued.
    """

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # the least recently used first
        self._items: dict[str, str] = {}
        self._size_bytes = 0
        self._lock = threading.Lock()

    def add(self, response: StoredResponse) -> None:
        with self._lock:
            if response.size_bytes + sum(it.size_bytes for it in self._lineage(response.previous_id)) > self._max_bytes:
                return  # it would evict everything else, and then itself
            self._responses[response.id] = response
            self._items.update(response.output)
            self._size_bytes += response.size_bytes
            self._use(response.id)
            while len(self._responses) > self._max_responses or self._size_bytes > self._max_bytes:
                self._remove(next(iter(self._responses.values())))

    def body(self, response_id: str) -> str:
        with self._lock:
            return self._find(response_id).body

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._remove(self._find(response_id))

    def item(self, item_id: str) -> str | None:
        """Return the JSON of the message for an output item, or None if it isn't stored."""
        with self._lock:
            return self._items.get(item_id)

    def history(self, response_id: str) -> list[Message]:
        """Return the input and output of a response and all its ancestors, oldest first. Raise if any is gone."""
        with self._lock:
            chain = self._use(response_id)
        if missing := chain[-1].previous_id if chain else response_id:
            subject = f"it continues {missing!r}, which" if chain else repr(missing[:100])
            message = f"previous_response_id: {subject} isn't stored; {NOT_STORED}. Send the whole chat as input"
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        return [message for response in reversed(chain) for message in response.messages()]

    def _find(self, response_id: str) -> StoredResponse:
        if response_id not in self._responses:
            raise ApiError(404, f"the response {response_id[:100]!r} isn't stored; {NOT_STORED}")
        return self._responses[response_id]

    def _lineage(self, response_id: str | None) -> Iterator[StoredResponse]:
        """Yield a response and then its ancestors, as far as they are stored."""
        while response_id and (response := self._responses.get(response_id)):
            yield response
            response_id = response.previous_id

    def _use(self, response_id: str) -> list[StoredResponse]:
        for response in (chain := list(self._lineage(response_id))):
            self._responses.move_to_end(response.id)
        return chain

    def _remove(self, response: StoredResponse) -> None:
        del self._responses[response.id]
        self._size_bytes -= response.size_bytes
        for item_id in response.output:
            del self._items[item_id]
