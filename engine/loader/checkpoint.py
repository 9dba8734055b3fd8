"""Reads checkpoints in the Hugging Face layout, with safetensors weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

import torch

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.files import ModelFiles
from kogtune.engine.loader.filling import fill_weights
from kogtune.engine.loader.layouts import locate, stored_name
from kogtune.engine.loader.schemes.matrices import QuantizedMatrices, refuse_undeclared
from kogtune.engine.loader.schemes.registry import read_scheme
from kogtune.engine.loader.slices import HEAD, MTP, embedding_name, expected_tensors
from kogtune.engine.loader.source import ModelSource
from kogtune.engine.loader.tensors import FLOAT_TYPES, Shards, StoredTensors
from kogtune.engine.loader.tokenizer import load_tokenizer
from kogtune.engine.model.families import text_config
from kogtune.engine.model.settings import GENERATION_FILE, Config
from kogtune.engine.model.spec import DType, ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.text.tokenizer import Tokenizer
from kogtune.kernels.sharding import ShardingPlan

log = logging.getLogger("kogtune")

# Tensors that are left out on purpose: images are refused, and drafts are a choice.
_OPTIONAL = "model.visual.", "model.vision_tower.", "model.embed_vision.", MTP


class Checkpoint(ModelSource):
    """A checkpoint in a folder or on the Hub."""

    random_weights = False

    def __init__(
        self, name: str, prefer_cache: bool = False, chat_template: str | None = None, revision: str | None = None
    ) -> None:
        self.name, self._files, self._chat_template = name, ModelFiles(name, prefer_cache, revision), chat_template
        config = self._files.read_json("config.json")
        if config is None:
            raise KogtuneError(f"{name} has no config.json; name a checkpoint in the Hugging Face layout")
        self.config = text_config(config)
        self._scheme, self._shards = read_scheme(self.config), Shards(self._files)

    def mtp_problem(self) -> str | None:
        """Also look for the tensors, because transformers drops them and keeps the config's setting."""
        if problem := super().mtp_problem():
            return problem
        with self._shards.open() as tensors:
            return None if any(name.startswith(MTP) for name in tensors) else f"it has no {MTP}* tensors"

    def with_stored_formats(self, spec: ModelSpec) -> ModelSpec:
        """Open the weights only if the config says that some are quantised. The tensors say which ones are."""
        if self._scheme is None:
            return spec
        if spec.dims.delay:
            raise KogtuneError("a quantised Laneformer checkpoint isn't supported; use --quantize on a 16-bit one")
        with self._shards.open() as tensors:
            return QuantizedMatrices(self._scheme, tensors, spec).spec

    def check(self, spec: ModelSpec) -> None:
        with self._shards.open() as tensors:
            if self._scheme is None:
                refuse_undeclared(tensors)
            # The released Laneformer is unverified, so an unknown tensor may mean maths that kogtune lacks.
            if spec.dims.delay and (stray := _first_unused(tensors, spec)):
                raise KogtuneError(f"{self.name} has the tensor {stray}, which kogtune's Laneformer doesn't use")
            quantized = QuantizedMatrices(self._scheme, tensors, spec)
            if quantized.parts and quantized.spec.formats != spec.formats:
                raise KogtuneError(f"{self.name} is already quantised in part; leave out --quantize")
            for expected in expected_tensors(spec):
                location = locate(expected, tensors, spec)
                for name in location.names:
                    if name not in quantized.parts:
                        tensors.expect(name, FLOAT_TYPES, location.stored_shape)

    def load_weights(self, spec: ModelSpec, sharding: ShardingPlan, devices: Sequence[str]) -> list[Weights]:
        with self._shards.open() as tensors:
            if stray := _first_unused(tensors, spec):
                log.warning("%s has tensors that its config.json doesn't use, such as %s.", self.name, stray)
            if spec.tied and self._shards.lists(HEAD) and _has_own_head(tensors, spec):
                spec = replace(spec, tied=False)
            quantized = QuantizedMatrices(self._scheme, tensors, spec)
            if unpacked := quantized.unpacked:
                log.warning(
                    "%d of the quantised tensors, such as %s, are held in 16 bits, because each shares a matrix, or "
                    "a layer's experts, with a tensor that is stored in another way.",
                    len(unpacked),
                    unpacked[0],
                )
            ranks = [Weights.allocate(spec, sharding, rank, device) for rank, device in enumerate(devices)]
            fill_weights(ranks, spec, tensors, quantized.parts)
        return ranks

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._files, self.config, self._chat_template)

    @cached_property
    def generation_config(self) -> Config:
        return self._files.read_json(GENERATION_FILE) or {}

    def stored_dtype(self) -> DType:
        """Return the dtype of the largest unquantised weight, because norm weights are often stored in float32."""
        with self._shards.open() as tensors:
            floats = (it for it in tensors.values() if it.name.endswith(".weight") and it.dtype in FLOAT_TYPES)
            largest = max(floats, key=lambda tensor: prod(tensor.shape), default=None)
            return FLOAT_TYPES[largest.dtype] if largest else "bfloat16"


def _first_unused(tensors: StoredTensors, spec: ModelSpec) -> str | None:
    """Return the name of the first stored weight or bias that the model doesn't use, or None.

    A bias of zeros doesn't count, because AutoGPTQ saves one for every matrix that has none.
    """
    used = (name for expected in expected_tensors(spec) for name in locate(expected, tensors, spec).names)
    strays = sorted(name for name in tensors.keys() - {HEAD, *used} if not name.startswith(_OPTIONAL))
    biases = (name for name in strays if name.endswith((".bias", "_bias")) and tensors[name][...].float().any())
    return min((*biases, *(name for name in strays if name.endswith(".weight"))), default=None)


def _has_own_head(tensors: StoredTensors, spec: ModelSpec) -> bool:
    """Return whether the checkpoint stores an LM head that differs from its embedding.

    Some fine-tunes train the head separately but leave the config saying tied. transformers unties them too.
    """
    head, embedding = tensors.get(HEAD), tensors.get(stored_name(embedding_name(spec.dims), tensors))
    if not head or not embedding:
        return False
    return head.shape == embedding.shape and not torch.equal(head[...], embedding[...])
