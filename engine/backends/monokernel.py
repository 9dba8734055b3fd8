"""The host side of both monokernels: prefill in torch, then one launch on each device for the whole reply.

On a GPU with a watchdog, the reply is split into short launches, which give the same tokens.
"""

import logging
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from kogtune.db.records import Parameters
from kogtune.engine.backends.arguments import RankArguments, Records
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.launcher import GpuLauncher, Launcher
from kogtune.engine.backends.workspace import Workspace
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.graphs import GraphedPrefill
from kogtune.engine.reference.transformer import Transformer, join_logits
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.common.arguments import Peers
from kogtune.kernels.common.build import Build, unsupported
from kogtune.kernels.common.parameters import unplaced
from kogtune.kernels.common.stopwatch import ENTRY_FIELDS
from kogtune.kernels.common.sync.routes import RouteShape
from kogtune.kernels.common.tracing import phases
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.portable.config import PortableConfig
from kogtune.kernels.version import kernel_digest
from kogtune.probes.identity import Device
from kogtune.probes.results import Skipped

log = logging.getLogger("kogtune")

KERNEL_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_PENDING = -1
_SHORT_PHASE_NS = 1000  # about what one exchange between CTAs takes
_POLL_S = 20e-6  # sleeping frees the core and the GIL, and delays a token by about a tenth of a millisecond
_LOGITS_PER_LAUNCH = 1 << 24  # bounds the GPU memory that `logits` takes

KernelConfig = TypeVar("KernelConfig", bound=HopperConfig | PortableConfig)


class MonokernelBackend(Backend[KernelConfig]):
    runs_ahead = True

    @classmethod
    def version(cls) -> str:
        return f"{kernel_digest(cls.name)}+triton-{triton.__version__}"

    @classmethod
    def unsupported(cls, placement: Placement) -> str | None:
        spec, device = placement.spec, placement.device
        wrong_dtype = None if spec.dtype in KERNEL_DTYPES else f"it runs bfloat16 and float16, not {spec.dtype}"
        too_small = f"{device.name} has fewer SMs than lanes" if device.is_gpu and not placement.lane_units else None
        # HIP makes ordinary memory current only at a synchronisation, so a running kernel may never see a peer's write.
        spans_amd = device.is_amd and len(placement.distinct_devices) > 1
        no_peers = "a monokernel can't span several AMD GPUs" if spans_amd else None
        return cls.wrong_device(device) or wrong_dtype or unsupported(spec.dims) or too_small or no_peers

    @staticmethod
    @abstractmethod
    def wrong_device(device: Device) -> str | None:
        """Return why no model can run on this device, or None if one can."""

    @staticmethod
    @abstractmethod
    def build(config: KernelConfig, placement: Placement) -> Build: ...

    @staticmethod
    def launcher(devices: Sequence[Device]) -> Launcher:
        return GpuLauncher(devices)

    def __init__(self, placement: Placement, weights: Sequence[Weights]) -> None:
        self._placement, self._launcher = placement, self.launcher(placement.devices)
        self._timeout_ms = _timeout_ms(self._launcher.default_timeout_ms)
        capacity, dtype, empty = placement.max_context, weights[0].embedding.dtype, self._launcher.empty
        self._model = Transformer.with_cache(placement.spec, weights, capacity, dtype, empty=empty)
        can_graph = placement.device.is_gpu and not placement.device.is_amd and len(weights) == 1
        self._graphs = GraphedPrefill(self._model) if can_graph else None
        self._ranks = [RankArguments(self._launcher, rank) for rank in self._model.ranks]
        self._chosen, self._cancel = empty((capacity,), torch.int32, None), empty((1,), torch.int32, None)
        self._bound: dict[Build, list[tuple[Any, ...]]] = {}
        self._workspaces: dict[RouteShape, list[Workspace] | Skipped] = {}
        if placement.rehearsal and placement.rehearsal.link_us:
            self._warn_of_coarse_clock("the rehearsal's link delay", placement.rehearsal.link_us * 1e3)

    def configure(self, config: KernelConfig, far: bool = False) -> None:
        """Use this config. With `far`, each CTA polls another chiplet's copy of the buffers, for benchmarks."""
        if problem := self.problem(config, self._placement):
            raise KogtuneError(problem)
        if (build := self.build(config, self._placement)) not in self._bound:
            self._launcher.prepare(build)
            self._bound[build] = [build.bind(rank.model, rank.cache) for rank in self._ranks]
        if isinstance(workspaces := self._workspaces_for(build.routes), Skipped):
            self.configure(unplaced(config))
        else:
            self.config, self._build, self._in_use, self._far = config, build, workspaces, far

    def warm_up(self) -> None:
        if self._graphs:
            self._graphs.warm_up()

    def prefill(self, token_ids: Sequence[int], start: int = 0) -> None:
        (self._graphs or self._model).prefill(token_ids, start)

    def decode(self, prompt: Sequence[int], sampler: Sampler, cached: int = 0) -> Generator[int, None, None]:
        self.prefill(prompt[cached:-1], cached)
        token, records, most = prompt[-1], [Records()] * len(self._ranks), self._launcher.max_steps
        for done in range(0, sampler.max_tokens, most):
            part = replace(sampler, max_tokens=min(sampler.max_tokens - done, most))
            token = yield from self._run(self._build, [token], len(prompt) - 1 + done, part, records)
            if token in sampler.end_tokens:
                return

    def abandon(self) -> None:
        super().abandon()
        self._cancel.numpy()[0] = 1

    def logits(self, token_ids: Sequence[int], prefilled: int = 0) -> Tensor:
        self.prefill(token_ids[:prefilled])
        vocab = min(self._placement.spec.dims.vocab, len(self._ranks) * self._placement.sharding.rank_vocab)
        result = torch.empty(len(token_ids) - prefilled, vocab, dtype=torch.float32)
        stride = min(max(_LOGITS_PER_LAUNCH // vocab, 1), self._launcher.max_steps)
        for start in range(prefilled, len(token_ids), stride):
            given = token_ids[start : start + stride]
            logits = [rank.empty_logits(len(given)) for rank in self._ranks]
            for _ in self._run(self._build, given, start, Sampler(len(given)), [Records(it) for it in logits]):
                pass
            result[start - prefilled :][: len(given)] = join_logits(logits, vocab)
        return result

    def trace(self, prompt: Sequence[int], steps: int) -> Tensor:
        """Decode with a build that times itself. Return `[ranks, CTAs, steps, phases, fields]`."""
        self._warn_of_coarse_clock("the trace's short phases", _SHORT_PHASE_NS)
        build = replace(self._build, traced=True)
        self._launcher.prepare(build)
        shape = build.plan.grid_size, steps, len(phases(build.plan.dims)), ENTRY_FIELDS.value
        traces = [self._launcher.empty(shape, torch.int64, rank.device).zero_() for rank in self._ranks]
        self.prefill(prompt[:-1])
        for _ in self._run(build, prompt[-1:], len(prompt) - 1, Sampler(steps), [Records(trace=it) for it in traces]):
            pass
        return torch.stack([trace.cpu() for trace in traces])

    def _warn_of_coarse_clock(self, timed: str, duration_ns: float) -> None:
        """Warn if the GPU's timer takes fewer than four steps in `duration_ns`. Its resolution depends on the card."""
        if 4 * (step_ns := self._launcher.clock_step_ns()) > duration_ns:
            log.warning("This GPU's timer moves in steps of %d ns, which is too coarse for %s.", step_ns, timed)

    def _workspaces_for(self, shape: RouteShape) -> list[Workspace] | Skipped:
        """Return each rank's workspace for this shape, allocating it on first use.

        Configs share workspaces, so the chiplets are mapped once, and no config gains from luckier addresses.
        """
        if shape not in self._workspaces:
            started = time.perf_counter()
            found = [Workspace.allocate(self._launcher, shape, rank.device) for rank in self._ranks]
            self.mapping_ms += (time.perf_counter() - started) * 1e3 if shape.copies > 1 else 0
            if unclear := next((it for it in found if isinstance(it, Skipped)), None):
                log.warning("Buffer placement is off (%s), so decoding may be slower.", unclear.reason)
            self._workspaces[shape] = unclear or [it for it in found if isinstance(it, Workspace)]
        return self._workspaces[shape]

    def _run(
        self, build: Build, given: Sequence[int], start: int, sampler: Sampler, records: Sequence[Records]
    ) -> Generator[int, None, int]:
        """Launch, yield each token as it appears in host memory, and return the last once every launch has ended."""
        launcher, chosen, cancel = self._launcher, self._chosen.numpy(), self._cancel.numpy()
        chosen[: sampler.max_tokens], cancel[0] = _PENDING, 0
        self._raise_if_abandoned()  # after `cancel` is cleared, so that no call to `abandon` is missed
        arguments = []
        each_rank = zip(self._ranks, self._bound[self._build], self._in_use, records, self._peers(), strict=True)
        for rank, bound, workspace, kept, peers in each_rank:
            request = rank.request(given, start, sampler, self._chosen, self._cancel, kept)
            table = workspace.far if self._far else workspace.near
            arguments.append((*bound, request, workspace.words.zero_(), table, self._timeout_ms, peers))
        try:
            launcher.start(build, arguments, self._timeout_ms)
            for step in range(sampler.max_tokens):
                while chosen[step] == _PENDING and not launcher.has_ended():
                    if self.is_abandoned:
                        launcher.interrupt()
                    time.sleep(_POLL_S)
                if (token := int(chosen[step])) == _PENDING:
                    self._raise_if_abandoned()
                    raise self._gave_up()
                yield token
                if token in sampler.end_tokens:
                    break
            return token
        except RuntimeError as error:  # a grid that can't be resident, or a fault on the GPU
            raise KogtuneError(f"the kernel failed: {first_line(error)}") from error
        except KeyboardInterrupt:
            launcher.interrupt()
            raise
        finally:
            cancel[0] = 1
            with suppress(RuntimeError):  # a fault is raised again by every later call
                launcher.wait()

    def _peers(self) -> list[Peers]:
        """Return each rank's `Peers` argument, with new, zeroed peer buffers."""
        sharding, rehearsal = self._placement.sharding, self._placement.rehearsal
        if sharding.lanes == 1:
            return [Peers((None,), None, first_lane=0, link_ns=0)]
        size = (self._build.peer_buffer.words,)
        buffers = tuple(self._launcher.empty(size, torch.int32, rank.device).zero_() for rank in self._ranks)
        if rehearsal:  # the first rank's write to a peer lands where that peer's write to it would
            stride = sharding.local_lanes * self._build.peer_buffer.section_words
            mirrors = tuple(buffers[0][rank * stride :] for rank in range(sharding.ranks))
            return [Peers(mirrors, buffers[0], first_lane=0, link_ns=round(rehearsal.link_us * 1e3))]
        return [Peers(buffers, buffer, rank * sharding.local_lanes, link_ns=0) for rank, buffer in enumerate(buffers)]

    def _gave_up(self) -> KogtuneError:
        """Return the error for a launch in which a wait timed out."""
        flags = [int(workspace.words[self._build.plan.buffers.abort]) for workspace in self._in_use]
        where = f" on XCD {max(flags) - 1}" if self._placement.device.is_amd else ""
        if len(flags) > 1:
            where += f" in rank {', '.join(str(rank) for rank, flag in enumerate(flags) if flag)} of {len(flags)}"
        return KogtuneError(
            f"the kernel gave up{where} after waiting {self._timeout_ms} ms for one of its CTAs; "
            "try again, or raise KOGTUNE_WAIT_TIMEOUT_MS if the device is shared or under a debugger"
        )


def gpu_builder(backend: type[Backend[Any]], placement: Placement) -> Callable[[Parameters], Build] | None:
    """Return a function from a config's parameters to its kernel build, or None if this backend compiles nothing."""
    if placement.device.is_gpu and issubclass(backend, MonokernelBackend):
        return lambda parameters: backend.build(backend.config_type(**parameters), placement)
    return None


def _timeout_ms(default: int) -> int:
    setting = os.environ.get("KOGTUNE_WAIT_TIMEOUT_MS") or str(default)
    if not setting.isdecimal() or not 0 < int(setting) < 2**31:
        raise KogtuneError(f"KOGTUNE_WAIT_TIMEOUT_MS must be a positive number of milliseconds, not {setting!r}")
    return int(setting)
