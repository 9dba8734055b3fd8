"""Reads checkpoints in the Hugging Face layout, with safetensors weights."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.files import ModelFiles
from kogtune.engine.loader.rounding import round_to_nearest
from kogtune.engine.loader.slices import HEAD, embedding_name, weight_slices
from kogtune.engine.loader.source import ModelSource
from kogtune.engine.loader.tokenizer import load_tokenizer
from kogtune.engine.loader.views import WeightSlice
from kogtune.engine.model.settings import GENERATION_FILE, Config, typed
from kogtune.engine.model.spec import DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.kernels.sharding import ShardingPlan

log = logging.getLogger("kogtune")

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_LEARNED = (".weight", ".bias")
_FLOAT_TYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Checkpoint(ModelSource):
    """A checkpoint in a folder or on the Hub. Here a "shard" is one of its safetensors files, not a rank."""

    random_weights = False

    def __init__(self, name: str, prefer_cache: bool = False) -> None:
        self.name, self._files = name, ModelFiles(name, prefer_cache)
        config = self._files.read_json("config.json")
        if config is None:
            raise KogtuneError(f"{name} has no config.json; name a checkpoint in the Hugging Face layout")
        self.config = config

    def check(self, spec: ModelSpec) -> None:
        with self._open() as files:
            # The released Laneformer is unverified, so an unknown tensor may mean maths that kogtune lacks.
            if spec.dims.delay and (stray := _first_unused(files, spec)):
                raise KogtuneError(f"{self.name} has the tensor {stray}, which kogtune's Laneformer doesn't use")
            for expected in _expected_tensors(spec):
                if (stored_name := _stored_name(name := expected.name, files, spec)) not in files:
                    raise KogtuneError(f"{self.name} lacks the tensor {name}; download or save it again")
                stored = files[stored_name].get_slice(stored_name)
                if stored.get_dtype() not in _FLOAT_TYPES:
                    raise KogtuneError(f"{name} is stored as {stored.get_dtype()}: quantisation isn't supported")
                if stored.get_shape() != list(expected.shape):
                    raise KogtuneError(
                        f"{name} has shape {stored.get_shape()}, but config.json implies {list(expected.shape)}"
                    )

    def load_weights(self, spec: ModelSpec, sharding: ShardingPlan, devices: Sequence[str]) -> list[Weights]:
        with self._open() as files:
            if stray := _first_unused(files, spec):
                log.warning("%s has tensors that its config.json doesn't use, such as %s.", self.name, stray)
            is_head_listed = not self._index or HEAD in self._index
            if spec.tied and is_head_listed and _has_own_head(files, spec):
                spec = replace(spec, tied=False)
            ranks = [Weights.allocate(spec, sharding, rank, device) for rank, device in enumerate(devices)]
            formats = spec.formats
            for weights in ranks:
                for weight_slice in weight_slices(weights):
                    stored_name, held = _stored_name(weight_slice.name, files, spec), weight_slice.format_in(formats)
                    for slab in weight_slice.slabs():
                        values = files[stored_name].get_slice(stored_name)[slab]
                        if held:
                            values = round_to_nearest(values.to(weight_slice.view.device), held)
                        weight_slice.fill(slab, values)
        return ranks

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._files, self.config)

    @cached_property
    def generation_config(self) -> Config:
        return self._files.read_json(GENERATION_FILE) or {}

    def stored_dtype(self) -> DType:
        """Return the dtype of the largest tensor, because norm weights are often stored in float32."""
        with self._open() as files:
            stored = (file.get_slice(name) for name, file in files.items())
            largest = max(stored, key=lambda tensor: prod(tensor.get_shape()), default=None)
            return _FLOAT_TYPES.get(largest.get_dtype() if largest else "", "bfloat16")  # `check` refuses any other

    @contextmanager
    def _open(self) -> Iterator[dict[str, Any]]:
        """Open the weights, and yield a map from each tensor's name to the open file that holds it.

        If several shards hold a tensor, the index decides, because the other copies may be stale.
        """
        with ExitStack() as stack:
            shards = {name: self._open_shard(name, stack) for name in {*self._index.values()} or [_SINGLE_FILE]}
            contents = {name: set(file.keys()) for name, file in shards.items()}
            copies = Counter(tensor for tensors in contents.values() for tensor in tensors)
            shard_of = {tensor: name for name, tensors in contents.items() for tensor in tensors if copies[tensor] == 1}
            for tensor, name in self._index.items():
                if tensor in copies and tensor not in contents[name]:
                    raise KogtuneError(f"{_INDEX} puts {tensor} in {name}, which lacks it; download {self.name} again")
                if tensor in copies:
                    shard_of[tensor] = name
            yield {tensor: shards[name] for tensor, name in shard_of.items()}

    def _open_shard(self, name: str, stack: ExitStack) -> Any:
        try:
            return stack.enter_context(safe_open(self._files.folder / name, "pt"))
        except (SafetensorError, OSError) as error:
            raise KogtuneError(f"can't read {name} of {self.name} ({first_line(error)}); download it again") from None

    @cached_property
    def _index(self) -> dict[str, str]:
        """Return the shard of each tensor, or {} if the weights are one file. Download the files that will be read."""
        try:
            index = self._complete_index()
        except KogtuneError:
            # Saving a model as one file leaves its old index behind.
            if self._files.missing([_SINGLE_FILE]):
                raise
            return {}
        if not index and self._files.missing([_SINGLE_FILE]):
            raise KogtuneError(f"{self.name} lacks {_SINGLE_FILE}; kogtune reads only safetensors weights")
        if index and _SINGLE_FILE not in index.values() and (self._files.folder / _SINGLE_FILE).exists():
            log.warning("Ignoring %s in %s, as %s names other files.", _SINGLE_FILE, self.name, _INDEX)
        return index

    def _complete_index(self) -> dict[str, str]:
        """Return the index's weight map, or {} if there is no index. Raise if a shard that it names is missing."""
        if (content := self._files.read_json(_INDEX)) is None:
            return {}
        index: dict[str, str] = typed(content, "weight_map", dict[str, str], "each tensor's file", file=_INDEX)
        if missing := self._files.missing(sorted(set(index.values()))):
            raise KogtuneError(f"{self.name} lacks the shard {missing[0]}; download it again")
        return index


def _expected_tensors(spec: ModelSpec) -> list[WeightSlice]:
    """List the tensors that the model needs, without allocating any memory."""
    return list(weight_slices(Weights.allocate(spec, ShardingPlan(spec.dims), 0, "meta")))


def _first_unused(files: dict[str, Any], spec: ModelSpec) -> str | None:
    """Return the name of the first stored weight or bias that the model doesn't use, or None."""
    strays = files.keys() - {HEAD, *(expected.name for expected in _expected_tensors(spec))}
    return min((name for name in strays if name.endswith(_LEARNED)), default=None)


def _stored_name(name: str, files: dict[str, Any], spec: ModelSpec) -> str:
    """Return the name that a tensor is stored under. A tied embedding may be saved under the LM head's name."""
    return HEAD if name == embedding_name(spec.dims) and spec.tied and name not in files and HEAD in files else name


def _has_own_head(files: dict[str, Any], spec: ModelSpec) -> bool:
    """Return whether the checkpoint stores an LM head that differs from its embedding.

    Some fine-tunes train the head separately but leave the config saying tied. transformers unties them too.
    """
    names = HEAD, embedding_name(spec.dims)
    if not all(name in files for name in names):
        return False
    head, embedding = (files[name].get_tensor(name) for name in names)
    return head.shape == embedding.shape and not torch.equal(head, embedding)
