"""Replays prefill as CUDA graphs, because the host launches its small kernels more slowly than the GPU runs them."""

import logging
import threading
from collections import deque

import torch

from kogtune.engine.errors import first_line
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.reference.padded import PaddedPrefill
from kogtune.engine.reference.transformer import Transformer

log = logging.getLogger("kogtune")

_SIZES = 32, 64, 128, 256, 512, 768, 1024  # a chunk is padded to one of these
_QUEUED_CHUNKS = 2  # enough to keep the GPU busy, while the caller can still stop or interleave between chunks
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class GraphedPrefill:
    """Prefills a model of one rank, with 16-bit activations, on an NVIDIA GPU, `chunk` tokens at a time.

    A chunk is padded in the same way whether it runs eagerly or as a graph, so both give the same bits.
    """

    def __init__(self, model: Transformer, chunk: int) -> None:
        self._cache, self._chunk = model.ranks[0].cache, chunk
        self._max_size = _padded_size(min(chunk, self._cache.capacity))
        self._padded = PaddedPrefill(model, self._max_size)
        self._stream = torch.cuda.Stream(self._cache.keys.device)  # type: ignore[no-untyped-call]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._uncapturable: set[int] = set()
        self._queued: deque[torch.cuda.Event] = deque()

    def warm_up(self) -> None:
        """Capture a graph for every size. The largest goes first, so that the others fit in its memory."""
        for size in reversed(_SIZES):
            if size <= self._max_size:
                self._queue(TokenRun([]), size)  # all padding, so it writes only the null page and the first state

    def prefill(self, run: TokenRun) -> None:
        """Queue the work on the device's current stream. It may still be running when this returns."""
        for chunk in run.chunks(self._chunk):
            self._queue(chunk, _padded_size(len(chunk.token_ids)))

    @torch.inference_mode(False)  # otherwise a capture's tensors could be written only in inference mode
    def _queue(self, chunk: TokenRun, size: int) -> None:
        if len(self._queued) == _QUEUED_CHUNKS:
            self._queued.popleft().synchronize()
        with torch.cuda.device(self._stream.device):  # Triton launches on the current device
            self._padded.inputs.load(chunk, size)
            if size in self._graphs:
                self._graphs[size].replay()
            elif size in self._uncapturable:
                self._padded.run(size)
            else:
                self._run_and_capture(size)
            self._queued.append(torch.cuda.current_stream().record_event())

    def _run_and_capture(self, size: int) -> None:
        """Run the chunk, then capture it. A capture runs nothing, and needs the libraries set up on its stream."""
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with _capturing, torch.cuda.stream(self._stream):
            self._padded.run(size)
            usual.wait_stream(self._stream)
            try:
                self._graphs[size] = self._capture(size)
            except RuntimeError as error:  # out of memory, or another thread used the GPU
                self._uncapturable.add(size)
                log.warning("Prefill may be slower, as it couldn't be captured: %s.", first_line(error))

    def _capture(self, size: int) -> torch.cuda.CUDAGraph:
        """Capture one size, in the memory pool that the graphs share because they run one at a time.

        This avoids `torch.cuda.graph`, which would synchronise the whole device.
        """
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(next((other.pool() for other in self._graphs.values()), None), "relaxed")
        try:
            self._padded.run(size)
        finally:
            graph.capture_end()
        return graph


def _padded_size(tokens: int) -> int:
    return next(size for size in _SIZES if size >= tokens)
