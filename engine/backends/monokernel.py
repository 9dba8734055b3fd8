"""The host side of both monokernels: prefill in torch, and one launch on each device for many steps of a batch.

On a GPU with a watchdog, a long run is split into short launches, which give the same tokens.
"""

import logging
import os
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from kogtune.db.records import Parameters
from kogtune.engine.backends.arguments import RankArguments, Records, mtp_depth
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import (
    BatchEntry,
    Draft,
    Lookup,
    Row,
    StepOutput,
    VerifiedStep,
    rows_with_drafts,
    spread_over_rows,
)
from kogtune.engine.backends.launcher import GpuLauncher, Launcher
from kogtune.engine.backends.mailbox import LOGPROB_STEPS, Mailbox
from kogtune.engine.backends.workspace import Workspace
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.kvcache.cache import PageTables
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.graphs import GraphedPrefill
from kogtune.engine.reference.routing import Routing
from kogtune.engine.reference.transformer import Transformer, join_logits
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.common.arguments import Peers
from kogtune.kernels.common.build import Build, unsupported
from kogtune.kernels.common.parameters import unplaced
from kogtune.kernels.common.stopwatch import ENTRY_FIELDS
from kogtune.kernels.common.sync.routes import RouteShape
from kogtune.kernels.common.tracing import phases
from kogtune.kernels.drafts import MAX_DRAFTING_PASSES, MAX_DRAFTING_STEPS
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.paging import MAX_BATCH
from kogtune.kernels.portable.config import PortableConfig
from kogtune.kernels.version import kernel_digest
from kogtune.probes.identity import Device
from kogtune.probes.results import Skipped

log = logging.getLogger("kogtune")

KERNEL_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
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
    def batch_rows(placement: Placement) -> int:
        """Return the batch rows of the kernel to build. One build serves every engine that batches or drafts."""
        return MAX_BATCH if placement.has_several_rows else 1

    @staticmethod
    def launcher(devices: Sequence[Device]) -> Launcher:
        return GpuLauncher(devices)

    def __init__(self, placement: Placement, weights: Sequence[Weights]) -> None:
        self.placement, self._launcher = placement, self.launcher(placement.devices)
        self._timeout_ms = _timeout_ms(self._launcher.default_timeout_ms)
        self._rows, chunk = self.batch_rows(placement), placement.prefill_chunk
        capacity, dtype, empty = placement.max_context, weights[0].embedding.dtype, self._launcher.empty
        self._model = Transformer.placed(placement, weights, dtype, empty)
        can_graph = placement.device.is_gpu and not placement.device.is_amd and len(weights) == 1
        self._graphs = GraphedPrefill(self._model, chunk) if can_graph else None
        self._mailbox = Mailbox(self._launcher, capacity, self._rows, placement.spec.dims.vocab)
        self._ranks = [RankArguments(self._launcher, rank, self._mailbox, self._rows) for rank in self._model.ranks]
        # A launch ends when its flag is set. Only `run` uses the first, so that `pause` cuts nothing else short.
        self._pause, self._cancel = empty((1,), torch.int32, None), empty((1,), torch.int32, None)
        self._bound: dict[Build, list[tuple[Any, ...]]] = {}
        self._workspaces: dict[RouteShape, list[Workspace] | Skipped] = {}
        if placement.rehearsal and placement.rehearsal.link_us:
            self._warn_of_coarse_clock("the rehearsal's link delay", placement.rehearsal.link_us * 1e3)

    def configure(self, config: KernelConfig, far: bool = False) -> None:
        """Use this config. With `far`, each CTA polls another chiplet's copy of the buffers, for benchmarks."""
        if problem := self.problem(config, self.placement):
            raise KogtuneError(problem)
        if (build := self.build(config, self.placement)) not in self._bound:
            self._launcher.prepare(build)
            self._bound[build] = [build.bind(rank.model, rank.cache) for rank in self._ranks]
        if isinstance(workspaces := self._workspaces_for(build.routes), Skipped):
            self.configure(unplaced(config))
        else:
            self.config, self._build, self._in_use, self._far = config, build, workspaces, far

    def warm_up(self) -> None:
        if self._graphs:
            self._graphs.warm_up()

    def prefill(self, run: TokenRun) -> None:
        self._model.settle(run)
        (self._graphs or self._model).prefill(run)

    def prefill_logits(self, run: TokenRun) -> Iterator[Tensor]:
        self._model.settle(run)
        return self._model.prefill_logits(run)

    def replay(self, run: TokenRun) -> None:
        pages = run.pages or self.own_pages(run.start + len(run.token_ids))
        for chunk in run.chunks(self._launcher.max_steps * self._rows):
            self._finish(self._build, spread_over_rows(chunk, pages, self._rows))

    def copy_page(self, source: int, target: int) -> None:
        self._model.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        self._model.copy_state(source, target)

    def run(self, batch: Sequence[BatchEntry]) -> Generator[list[StepOutput], None, None]:
        inputs, done = {entry: batch[entry].token for entry in range(len(batch))}, 0
        has_logprobs = any(entry.sampler.logprobs is not None for entry in batch)
        most = min(self._launcher.max_steps, LOGPROB_STEPS) if has_logprobs else self._launcher.max_steps
        while inputs and not (done and self.is_paused):
            entries, rows = list(inputs), [_row(batch[entry], token, done, most) for entry, token in inputs.items()]
            with closing(self._launch(self._build, rows, may_pause=True)) as steps:
                for step in steps:
                    outputs = [StepOutput(entries[row], token, logprobs) for row, token, logprobs, _ in step.outputs]
                    done += 1
                    inputs = {it.entry: it.token for it in outputs if batch[it.entry].sampler.goes_on(done, it.token)}
                    yield outputs

    def verify(
        self,
        batch: Sequence[BatchEntry],
        drafts: Sequence[Draft],
        steps: int = 1,
        lookups: Sequence[Lookup] | None = None,
    ) -> Generator[VerifiedStep, None, None]:
        rows, entries = list[Row](), {}
        for index, (entry, draft) in enumerate(zip(batch, drafts, strict=True)):
            entries[len(rows)] = index
            rows += rows_with_drafts(entry, draft, lookups[index] if lookups else None)
        most = min(steps, self._launcher.max_steps, MAX_DRAFTING_STEPS, MAX_DRAFTING_PASSES // (1 + mtp_depth(rows)))
        with closing(self._launch(self._build, rows, may_pause=True, drafting_steps=most)) as launched:
            for outputs, checked, seconds in launched:
                outputs = [StepOutput(entries[output.entry], *output[1:]) for output in outputs]
                yield VerifiedStep(outputs, {entries[row]: draft for row, draft in checked.items()}, seconds)

    def pause(self) -> None:
        super().pause()
        self._pause.numpy()[0] = 1

    def abandon(self) -> None:
        super().abandon()
        self._pause.numpy()[0] = self._cancel.numpy()[0] = 1

    def logits(
        self,
        token_ids: Sequence[int],
        prefilled: int = 0,
        pages: PageTables | None = None,
        choices: Tensor | None = None,
        state: int = 0,
    ) -> Tensor:
        pages, sparse = pages or self.own_pages(len(token_ids)), self.placement.spec.dims.model_sparse_layers
        prompt, decoded = TokenRun(token_ids, 0, pages, state).split(prefilled)
        if choices is None:
            self.prefill(prompt)
        else:
            self._model.prefill(prompt, Routing(choices))
        vocab = min(self.placement.spec.dims.vocab, len(self._ranks) * self.placement.sharding.rank_vocab)
        result = torch.empty(len(token_ids) - prefilled, vocab, dtype=torch.float32)
        stride = min(max(_LOGITS_PER_LAUNCH // vocab // self._rows, 1), self._launcher.max_steps) * self._rows
        for chunk in decoded.chunks(stride):
            start, given, rows = chunk.start, chunk.token_ids, spread_over_rows(chunk, pages, self._rows)
            records = [rank.empty_records(rows[0].sampler.max_tokens) for rank in self._ranks]
            self._finish(self._build, rows, records)
            logits = [it.logits for it in records if it.logits is not None]
            result[start - prefilled :][: len(given)] = join_logits(logits, vocab)[: len(given)]
            if choices is not None and (chosen := records[0].choices) is not None:
                choices[sparse, start : start + len(given)] = chosen[: len(given), sparse].transpose(0, 1).cpu().long()
        return result

    def trace(self, prompts: Sequence[Sequence[int]], steps: int) -> Tensor:
        """Decode the prompts together with a build that times itself. Return `[ranks, CTAs, steps, phases, fields]`."""
        self._warn_of_coarse_clock("the trace's short phases", _SHORT_PHASE_NS)
        build = replace(self._build, traced=True)
        self._launcher.prepare(build)
        shape = build.plan.grid_size, steps, len(phases(build.plan.dims)), ENTRY_FIELDS.value
        traces = [self._launcher.empty(shape, torch.int64, rank.device).zero_() for rank in self._ranks]
        rows = []
        for sequence, prompt in enumerate(prompts):
            pages = self.own_pages(len(prompt) - 1 + steps, sequence)
            self.prefill(TokenRun(prompt[:-1], 0, pages, sequence, prompt[-1]))
            rows.append(Row(pages, len(prompt) - 1, prompt[-1:], Sampler(steps), state=sequence))
        self._finish(build, rows, [Records(trace=it) for it in traces])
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

    def _finish(self, build: Build, rows: Sequence[Row], records: Sequence[Records] = ()) -> None:
        """Run a launch to its end, for what it writes besides tokens."""
        for _ in self._launch(build, rows, records):
            pass

    def _launch(
        self,
        build: Build,
        rows: Sequence[Row],
        records: Sequence[Records] = (),
        may_pause: bool = False,
        drafting_steps: int | None = None,
    ) -> Generator[VerifiedStep, None, None]:
        """Launch, and yield each step by row as it appears in host memory. Return once the launch ends."""
        steps = min(max(row.sampler.max_tokens for row in rows), drafting_steps or sys.maxsize)
        flag = self._pause if may_pause else self._cancel
        launcher, mailbox, pause = self._launcher, self._mailbox, flag.numpy()
        pause[0] = 0  # before the two checks, so that no call from another thread is missed
        self._raise_if_abandoned()
        if may_pause and self.is_paused:
            pause[0] = 1
        arguments = self._arguments(rows, steps, flag, records or [Records()] * len(self._ranks))
        try:
            mailbox.open(rows, steps, is_timed=drafting_steps is not None)
            launcher.start(build, arguments, self._timeout_ms)
            while mailbox.live and (step := self._await_step()):
                yield step
        except RuntimeError as error:  # a grid that can't be resident, or a fault on the GPU
            raise KogtuneError(f"the kernel failed: {first_line(error)}") from error
        except KeyboardInterrupt:
            launcher.interrupt()
            raise
        finally:
            pause[0] = 1
            mailbox.close()
            with suppress(RuntimeError):  # a fault is raised again by every later call
                launcher.wait()

    def _await_step(self) -> VerifiedStep | None:
        """Wait for the launch's next step. Return None if the launch ended before it."""
        has_ended = False
        while (step := self._mailbox.read()) is None:
            if has_ended:
                self._raise_if_abandoned()
                self._raise_if_timed_out()
                return None
            if not (has_ended := self._launcher.has_ended()):
                if self.is_abandoned:
                    self._launcher.interrupt()
                time.sleep(_POLL_S)
        return step

    def _arguments(
        self, rows: Sequence[Row], steps: int, flag: Tensor, records: Sequence[Records]
    ) -> list[tuple[Any, ...]]:
        """Return each rank's arguments for a launch, and clear its workspace."""
        arguments = []
        each_rank = zip(self._ranks, self._bound[self._build], self._in_use, records, self._peers(), strict=True)
        for rank, bound, workspace, kept, peers in each_rank:
            batch = rank.batch(rows, steps, flag, self._timeout_ms, kept)
            table = workspace.far if self._far else workspace.near
            arguments.append((*bound, batch, workspace.words.zero_(), table, self._timeout_ms, peers))
        return arguments

    def _peers(self) -> list[Peers]:
        """Return each rank's `Peers` argument, with new, zeroed peer buffers."""
        sharding, rehearsal = self.placement.sharding, self.placement.rehearsal
        if sharding.lanes == 1:
            return [Peers((None,), None, first_lane=0, link_ns=0)]
        size = (self._build.peer_buffer.words,)
        buffers = tuple(self._launcher.empty(size, torch.int32, rank.device).zero_() for rank in self._ranks)
        if rehearsal:  # the first rank's write to a peer lands where that peer's write to it would
            stride = sharding.local_lanes * self._build.peer_buffer.section_words
            mirrors = tuple(buffers[0][rank * stride :] for rank in range(sharding.ranks))
            return [Peers(mirrors, buffers[0], first_lane=0, link_ns=round(rehearsal.link_us * 1e3))]
        return [Peers(buffers, buffer, rank * sharding.local_lanes, link_ns=0) for rank, buffer in enumerate(buffers)]

    def _raise_if_timed_out(self) -> None:
        flags = [int(workspace.words[self._build.plan.buffers.abort]) for workspace in self._in_use]
        if not any(flags):
            return
        where = f" on XCD {max(flags) - 1}" if self.placement.device.is_amd else ""
        if len(flags) > 1:
            where += f" in rank {', '.join(str(rank) for rank, flag in enumerate(flags) if flag)} of {len(flags)}"
        raise KogtuneError(
            f"the kernel gave up{where} after waiting {self._timeout_ms} ms for one of its CTAs; "
            "try again, or raise KOGTUNE_WAIT_TIMEOUT_MS if the device is shared or under a debugger"
        )


def gpu_builder(backend: type[Backend[Any]], placement: Placement) -> Callable[[Parameters], Build] | None:
    """Return a function from a config's parameters to its kernel build, or None if this backend compiles nothing."""
    if placement.device.is_gpu and issubclass(backend, MonokernelBackend):
        return lambda parameters: backend.build(backend.config_type(**parameters), placement)
    return None


def _row(entry: BatchEntry, token: int, done: int, most: int) -> Row:
    """Return the row that continues an entry after `done` steps, for up to `most` more."""
    sampler = replace(entry.sampler, max_tokens=min(entry.sampler.max_tokens - done, most))
    return Row(
        entry.pages,
        entry.position + done,
        [entry.token, *entry.known][done:] or [token],
        sampler,
        processor=entry.processor,
        state=entry.state,
    )


def _timeout_ms(default: int) -> int:
    setting = os.environ.get("KOGTUNE_WAIT_TIMEOUT_MS") or str(default)
    if not setting.isdecimal() or not 0 < int(setting) < 2**31:
        raise KogtuneError(f"KOGTUNE_WAIT_TIMEOUT_MS must be a positive number of milliseconds, not {setting!r}")
    return int(setting)
