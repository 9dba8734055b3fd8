"""HTTP clients that time streamed replies. They parse nothing until the last reply ends, so they stay cheap."""

import asyncio
import json
import time
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import urlsplit

GREEDY_STREAM = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}

NO_DRAFTS = "--speculate", "off"  # random weights write loops, which drafts would make look fast


class Timeline(NamedTuple):
    """One reply as its client saw it."""

    sent: float
    arrivals: list[tuple[float, int]]  # each chunk's time, and the reply's tokens so far
    cached_tokens: int
    kogtune: dict

    @property
    def tokens(self):
        return self.arrivals[-1][1]

    @property
    def tokens_per_s(self):
        """Return the speed from the first text to the last token."""
        (first, tokens_then), (last, tokens) = self.arrivals[0], self.arrivals[-1]
        return (tokens - tokens_then) / (last - first)

    def gaps(self):
        """Yield the start and the end of each wait for one token.

        A token that is part of a character has no chunk of its own, so a wait that spans several tokens is skipped.
        """
        return ((start, end) for (start, before), (end, after) in pairwise(self.arrivals) if after == before + 1)


def together(timelines):
    """Return all the replies' tokens over the time from the first request to the last token."""
    start, end = min(it.sent for it in timelines), max(it.arrivals[-1][0] for it in timelines)
    return sum(it.tokens for it in timelines) / (end - start)


class Client(asyncio.Protocol):
    """One request on a connection of its own."""

    def __init__(self, host, body):
        content = json.dumps(GREEDY_STREAM | body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: {len(content)}"
        self._request, self._reads = head.encode() + b"\r\n\r\n" + content, []
        self.has_begun, self.has_ended = asyncio.Event(), asyncio.Event()

    @classmethod
    async def connect(cls, url, body):
        address, loop = urlsplit(url), asyncio.get_running_loop()
        _, client = await loop.create_connection(lambda: cls(address.netloc, body), address.hostname, address.port)
        return client

    def send(self):
        self._sent = time.perf_counter()
        self._transport.write(self._request)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._reads.append((time.perf_counter(), data))
        self.has_begun.set()

    def connection_lost(self, _error):
        self.has_begun.set()
        self.has_ended.set()

    def timeline(self):
        """Parse what arrived. The server puts only whole events in an HTTP chunk, so no event has framing inside."""
        chunks, rest = [], b""
        for at, data in self._reads:
            *lines, rest = (rest + data).split(b"\n")
            chunks += [(at, json.loads(line[len("data: ") :])) for line in lines if line.startswith(b"data: {")]
        if not chunks or "error" in chunks[-1][1] or chunks[-1][1]["choices"]:
            raise RuntimeError(f"a reply failed, and ended with {b''.join(data for _, data in self._reads)[-400:]}")
        arrivals = [(at, chunk["usage"]["completion_tokens"]) for at, chunk in chunks if chunk["usage"]]
        if len(arrivals) > 1 and arrivals[-2][1] == arrivals[-1][1]:
            arrivals.pop()  # the last token came before the final counts
        (_, finish), (_, counts) = chunks[-2:]
        cached = counts["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Timeline(self._sent, arrivals, cached, finish["kogtune"])


def stream_all(url, bodies, then=()):
    """Send `bodies` at once, and `then` once all of those have a token. Return each reply's `Timeline`."""

    async def run():
        clients = [await Client.connect(url, body) for body in (*bodies, *then)]
        for group in (clients[: len(bodies)], clients[len(bodies) :]):
            for client in group:
                client.send()
            for client in group:
                await client.has_begun.wait()
        for client in clients:
            await client.has_ended.wait()
        return clients

    return [client.timeline() for client in asyncio.run(run())]
