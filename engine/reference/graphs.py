"""Replays prefill as CUDA graphs, because the host launches its small kernels more slowly than the GPU runs them."""

import logging
import threading
from collections.abc import Sequence

import torch

from kogtune.engine.errors import first_line
from kogtune.engine.reference.attention import FlashMetadata
from kogtune.engine.reference.transformer import Transformer, chunks

log = logging.getLogger("kogtune")

_SIZES = 32, 64, 128, 256, 512, 768, 1024  # a chunk is padded to one of these
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class GraphedPrefill:
    """Prefills a 16-bit model of one rank on an NVIDIA GPU. The padding's KV entries land past the prompt."""

    def __init__(self, model: Transformer) -> None:
        [rank] = model.ranks
        self._model, self._cache, self._capacity = model, rank.cache, len(rank.cache.cos)
        device = rank.cache.keys.device
        self._inputs = torch.zeros(1 + _SIZES[-1], dtype=torch.int64, device=device)  # the start, then the tokens
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._uncapturable: set[int] = set()

    def warm_up(self) -> None:
        """Capture a graph for every size. The largest goes first, so that the others fit in its memory."""
        for size in reversed(_SIZES):
            if size <= self._capacity:
                self.prefill([0] * size)

    @torch.inference_mode(False)  # otherwise a capture's tensors could be written only in inference mode
    def prefill(self, token_ids: Sequence[int], start: int = 0) -> None:
        for position, chunk in chunks(token_ids, start):
            size = next(size for size in _SIZES if size >= len(chunk))
            self._inputs[: 1 + size].copy_(torch.tensor([position, *chunk, *[0] * (size - len(chunk))]))
            if position + size > self._capacity or size in self._uncapturable:
                self._run(len(chunk))
            elif size in self._graphs:
                self._graphs[size].replay()
            else:
                self._run_and_capture(size)

    def _run(self, tokens: int) -> None:
        self._model.run(self._inputs[1 : 1 + tokens], [FlashMetadata(self._cache, self._inputs[0], tokens)])

    def _run_and_capture(self, size: int) -> None:
        """Run the chunk, then capture it. A capture runs nothing, and needs the libraries set up on its stream."""
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        with _capturing, torch.cuda.stream(self._stream):
            self._run(size)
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
            self._run(size)
        finally:
            graph.capture_end()
        return graph
