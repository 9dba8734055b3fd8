"""Checkpoints in the Hugging Face layout, with safetensors weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.files import ModelFiles
from kogtune.engine.source import ModelSource
from kogtune.engine.spec import ModelSpec
from kogtune.engine.text import Tokenizer, load_tokenizer
from kogtune.engine.weights import EMBEDDING, HEAD, Weights

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = ("BF16", "F16", "F32")


class Checkpoint(ModelSource):
    random_weights = False

    def __init__(self, name: str) -> None:
        self.name, self._files = name, ModelFiles(name)
        config = self._files.read_json("config.json")
        if config is None:
            raise KogtuneError(f"{name} has no config.json; name a checkpoint in the Hugging Face layout")
        self.config = config

    def check(self, spec: ModelSpec) -> None:
        with self._open() as shards:
            for name, wanted in Weights.allocate(spec, "meta").by_checkpoint_name().items():
                if (stored_name := _stored_name(name, shards, spec)) not in shards:
                    raise KogtuneError(f"{self.name} lacks the tensor {name}; download or save it again")
                stored = shards[stored_name].get_slice(stored_name)
                if stored.get_dtype() not in _FLOAT_TYPES:
                    raise KogtuneError(f"{name} is stored as {stored.get_dtype()}: quantisation isn't supported")
                if stored.get_shape() != list(wanted.shape):
                    raise KogtuneError(
                        f"{name} has shape {stored.get_shape()}, but config.json implies {list(wanted.shape)}"
                    )

    def load_weights(self, spec: ModelSpec, device: str) -> Weights:
        with self._open() as shards:
            if spec.tied and _has_own_head(shards):
                spec = replace(spec, tied=False)
            weights = Weights.allocate(spec, device)
            for name, tensor in weights.by_checkpoint_name().items():
                stored_name = _stored_name(name, shards, spec)
                tensor.copy_(shards[stored_name].get_tensor(stored_name))
        return weights

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._files.folder, self.config)

    def end_tokens(self) -> frozenset[int]:
        found: set[int] = set()
        for config in (self.config, self._files.read_json("generation_config.json") or {}):
            ids = config.get("eos_token_id")
            found.update(token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int))
        return frozenset(found)

    @contextmanager
    def _open(self) -> Iterator[dict[str, Any]]:
        """The open shard that holds each tensor."""
        with ExitStack() as stack:
            shards = {}
            for name in self._shard_names():
                try:
                    shard = stack.enter_context(safe_open(self._files.folder / name, "pt"))
                except (SafetensorError, OSError) as error:
                    raise KogtuneError(
                        f"can't read {name} of {self.name} ({first_line(error)}); download it again"
                    ) from None
                shards.update(dict.fromkeys(shard.keys(), shard))
            yield shards

    def _shard_names(self) -> list[str]:
        index = None if (self._files.folder / _SINGLE_FILE).exists() else self._files.read_json(_INDEX)
        if index is not None and not isinstance(index.get("weight_map"), dict):
            raise KogtuneError(f"{_INDEX} of {self.name} has no weight_map; download it again")
        names = sorted(set(map(str, index["weight_map"].values()))) if index else [_SINGLE_FILE]
        self._files.fetch(names)
        for name in names:
            if not (self._files.folder / name).exists():
                cure = "download it again" if index else "kogtune reads only safetensors weights"
                raise KogtuneError(f"{self.name} lacks {'the shard ' if index else ''}{name}; {cure}")
        return names


def _stored_name(name: str, shards: dict[str, Any], spec: ModelSpec) -> str:
    """A tied table is saved under either of its names."""
    return HEAD if name == EMBEDDING and spec.tied and name not in shards and HEAD in shards else name


def _has_own_head(shards: dict[str, Any]) -> bool:
    """Some fine-tunes train the head apart but leave the config saying tied. transformers unties them too."""
    if HEAD not in shards or EMBEDDING not in shards:
        return False
    head, embedding = (shards[name].get_tensor(name) for name in (HEAD, EMBEDDING))
    return head.shape == embedding.shape and not torch.equal(head, embedding)
