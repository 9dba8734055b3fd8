"""The `torch` backend: the reference model, one token at a time. It runs on any device."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry, Draft, Lookup, StepOutput, VerifiedStep
from kogtune.engine.backends.torch_config import TorchConfig, source_digest, thread_limit
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import PageTables
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.model.spec import DTYPE_BYTES, DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.routing import Routing
from kogtune.engine.reference.transformer import PerRank, Transformer
from kogtune.engine.sampling.logprobs import token_logprobs
from kogtune.probes.cpu import using_threads

_DEFAULT_MAX_THREADS = 16  # one token's GEMVs are too small to gain from more threads


class TorchBackend(Backend[TorchConfig]):
    name = "torch"
    config_type = TorchConfig

    @staticmethod
    def version() -> str:
        return f"{source_digest()}+torch-{torch.__version__}"

    @classmethod
    def unsupported(cls, placement: Placement) -> str | None:
        return "only a monokernel can rehearse" if placement.rehearsal else None

    @staticmethod
    def default_config(placement: Placement) -> TorchConfig:
        threads = min(placement.device.hardware.units, thread_limit() or _DEFAULT_MAX_THREADS)
        return TorchConfig(1 if placement.device.is_gpu else threads, placement.spec.dtype)

    @staticmethod
    def within_limits(config: TorchConfig) -> tuple[TorchConfig, str | None]:
        if (limit := thread_limit()) and config.threads > limit:
            return replace(config, threads=limit), f"OMP_NUM_THREADS cuts its {config.threads} threads to {limit}"
        return config, None

    @staticmethod
    def problem(config: TorchConfig, placement: Placement) -> str | None:
        spec, cores = placement.spec, placement.device.hardware.units
        if type(config.threads) is not int or not 1 <= config.threads <= cores:
            return f"{config.threads!r} threads don't fit on {cores} cores"
        if config.compute_dtype not in (spec.dtype, "float32"):
            return f"a {spec.dtype} model can't be computed in {config.compute_dtype}"
        # Packed weights aren't copied, because they are dequantised at each use.
        packed = sum(len(it.layers) * it.experts * it.rows * it.input_width for it in spec.dims.matrices if it.format)
        widened_bytes = (spec.parameters - packed) * DTYPE_BYTES["float32"] + placement.cache_bytes("float32")
        free_bytes = placement.free_bytes * placement.sharding.ranks
        if config.compute_dtype != spec.dtype and spec.weight_bytes + widened_bytes > free_bytes:
            return "there is no memory for a float32 copy unless --max-context is lower"
        return None

    @staticmethod
    def compute_dtype(config: TorchConfig, spec: ModelSpec) -> DType:
        return config.compute_dtype

    def __init__(self, placement: Placement, weights: Sequence[Weights]) -> None:
        self.placement = placement
        self.config = self.default_config(placement)
        self._model = self._in_dtype(weights, weights[0].embedding.dtype)
        self._guessed: dict[int, tuple[int, PerRank]] = {}  # by slot: the next position, and the MTP head's output

    def configure(self, config: TorchConfig) -> None:
        if problem := self.problem(config, self.placement):
            raise KogtuneError(problem)
        self.config = config
        if (dtype := getattr(torch, config.compute_dtype)) != self._model.ranks[0].cache.keys.dtype:
            # Converting to float32 and back loses nothing.
            self._model = self._in_dtype([part.weights for part in self._model.ranks], dtype)
            self.cache_epoch += 1

    def prefill(self, run: TokenRun) -> None:
        with using_threads(self.config.threads):
            self._model.prefill(run)

    def prefill_logits(self, run: TokenRun) -> Iterator[Tensor]:
        with using_threads(self.config.threads):
            yield from self._model.prefill_logits(run)

    def replay(self, run: TokenRun) -> None:
        for token in run.chunks(1):
            self._raise_if_abandoned()
            self.prefill(token)

    def copy_page(self, source: int, target: int) -> None:
        self._model.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        self._model.copy_state(source, target)

    def run(self, batch: Sequence[BatchEntry]) -> Generator[list[StepOutput], None, None]:
        """Step each sequence in turn. One matmul for all would make a reply's bits depend on its neighbours."""
        inputs, step = {index: entry.token for index, entry in enumerate(batch)}, 0
        while inputs:
            outputs = [self._choose(index, batch[index], token, step) for index, token in inputs.items()]
            inputs = {
                index: batch[index].known[step] if step < len(batch[index].known) else token
                for index, token, *_ in outputs
                if batch[index].sampler.goes_on(step + 1, token)
            }
            step += 1
            yield outputs
            if self.is_paused:
                return

    def verify(
        self,
        batch: Sequence[BatchEntry],
        drafts: Sequence[Draft],
        steps: int = 1,
        lookups: Sequence[Lookup] | None = None,
    ) -> Generator[VerifiedStep, None, None]:
        """Check drafts one at a time, as one matmul for all would change their bits. This saves steps, but no time."""
        outputs = []
        for index, (entry, draft) in enumerate(zip(batch, drafts, strict=True)):
            token = entry.token
            for step, guess in enumerate([*draft.tokens, None]):
                outputs.append(self._choose(index, entry, token, step)._replace(drafted=len(draft.tokens)))
                if (token := outputs[-1].token) != guess or not entry.sampler.goes_on(step + 1, token):
                    break
        yield VerifiedStep(outputs, dict(enumerate(drafts)))

    def guess(self, entry: BatchEntry, length: int) -> Draft:
        position, states = self._guessed.pop(entry.state, (None, []))
        tokens: list[int] = []
        with using_threads(self.config.threads):
            for at in range(entry.position, entry.position + length) if position == entry.position else ():
                if tokens:
                    run = TokenRun([entry.token], at - 1, entry.pages, entry.state, next_token=tokens[-1])
                    states = self._model.guess(states, run, "mtp_head")
                tokens.append(entry.sampler.choose(self._model.logits(states, "mtp_head")[0], at))
        return Draft(tokens)

    def logits(
        self,
        token_ids: Sequence[int],
        prefilled: int = 0,
        pages: PageTables | None = None,
        choices: Tensor | None = None,
        state: int = 0,
    ) -> Tensor:
        prompt, decoded = TokenRun(token_ids, 0, pages, state).split(prefilled)
        routing = None if choices is None else Routing(choices)
        with using_threads(self.config.threads):
            self._model.prefill(prompt, routing)
        return torch.stack([self._step(token, routing)[1].cpu() for token in decoded.chunks(1)])

    def _choose(self, index: int, entry: BatchEntry, token: int, step: int) -> StepOutput:
        position, sampler, processor = entry.position + step, entry.sampler, entry.processor
        states, logits = self._step(run := TokenRun([token], position, entry.pages, entry.state))
        chosen = sampler.choose(processor(logits) if processor else logits, position)
        if self.placement.spec.dims.mtp:
            with using_threads(self.config.threads):
                self._guessed[entry.state] = position + 1, self._model.guess(states, run._replace(next_token=chosen))
        if processor:
            processor.advance(chosen)
        if sampler.logprobs is None:
            return StepOutput(index, chosen)
        return StepOutput(index, chosen, token_logprobs(logits[None], [chosen], sampler.logprobs)[0])

    def _step(self, token: TokenRun, routing: Routing | None = None) -> tuple[PerRank, Tensor]:
        """Return one token's final hidden states and its logits."""
        self._raise_if_abandoned()
        with using_threads(self.config.threads):
            states = self._model.forward(token, routing)
            return states, self._model.logits(states)[0]

    @torch.inference_mode(False)  # or the cache could be written only in that mode
    def _in_dtype(self, weights: Sequence[Weights], dtype: torch.dtype) -> Transformer:
        return Transformer.placed(self.placement, [part.to(dtype) for part in weights], dtype)
