"""Checkpoints in the Hugging Face layout, with safetensors weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.files import ModelFiles
from kogtune.engine.pieces import HEAD, embedding_name, pieces
from kogtune.engine.settings import Config
from kogtune.engine.source import ModelSource
from kogtune.engine.spec import ModelSpec
from kogtune.engine.text import Tokenizer, load_tokenizer
from kogtune.engine.weights import Weights
from kogtune.kernels.split import Split

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_LEARNED = (".weight", ".bias")
_FLOAT_TYPES = ("BF16", "F16", "F32")


class Checkpoint(ModelSource):
    random_weights = False

    def __init__(self, name: str, prefer_cache: bool = False) -> None:
        self.name, self._files = name, ModelFiles(name, prefer_cache)
        config = self._files.read_json("config.json")
        if config is None:
            raise KogtuneError(f"{name} has no config.json; name a checkpoint in the Hugging Face layout")
        self.config = config

    def check(self, spec: ModelSpec) -> None:
        with self._open() as files:
            wanted = list(pieces(Weights.allocate(spec, Split(spec.dims), 0, "meta")))
            unused = (name for name in files.keys() - {HEAD, *(it.name for it in wanted)} if name.endswith(_LEARNED))
            if spec.dims.delay and (stray := min(unused, default=None)):  # the release may have more than we know of
                raise KogtuneError(f"{self.name} has the tensor {stray}, which no Laneformer that kogtune knows has")
            for piece in wanted:
                if (stored_name := _stored_name(name := piece.name, files, spec)) not in files:
                    raise KogtuneError(f"{self.name} lacks the tensor {name}; download or save it again")
                stored = files[stored_name].get_slice(stored_name)
                if stored.get_dtype() not in _FLOAT_TYPES:
                    raise KogtuneError(f"{name} is stored as {stored.get_dtype()}: quantisation isn't supported")
                if stored.get_shape() != list(piece.shape):
                    raise KogtuneError(
                        f"{name} has shape {stored.get_shape()}, but config.json implies {list(piece.shape)}"
                    )

    def load_weights(self, spec: ModelSpec, split: Split, devices: Sequence[str]) -> list[Weights]:
        with self._open() as files:
            if spec.tied and _has_own_head(files, spec):
                spec = replace(spec, tied=False)
            shards = [Weights.allocate(spec, split, shard, device) for shard, device in enumerate(devices)]
            for piece in (piece for weights in shards for piece in pieces(weights) if piece.view.numel()):
                stored_name = _stored_name(piece.name, files, spec)
                piece.fill(files[stored_name].get_slice(stored_name)[piece.index])
        return shards

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._files.folder, self.config)

    @cached_property
    def generation_config(self) -> Config:
        return self._files.read_json("generation_config.json") or {}

    @contextmanager
    def _open(self) -> Iterator[dict[str, Any]]:
        """The open file that holds each tensor."""
        with ExitStack() as stack:
            files = {}
            for name in self._file_names():
                try:
                    file = stack.enter_context(safe_open(self._files.folder / name, "pt"))
                except (SafetensorError, OSError) as error:
                    raise KogtuneError(
                        f"can't read {name} of {self.name} ({first_line(error)}); download it again"
                    ) from None
                files.update(dict.fromkeys(file.keys(), file))
            yield files

    def _file_names(self) -> list[str]:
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


def _stored_name(name: str, files: dict[str, Any], spec: ModelSpec) -> str:
    """A tied table is saved under either of its names."""
    return HEAD if name == embedding_name(spec.dims) and spec.tied and name not in files and HEAD in files else name


def _has_own_head(files: dict[str, Any], spec: ModelSpec) -> bool:
    """Some fine-tunes train the head apart but leave the config saying tied. transformers unties them too."""
    names = HEAD, embedding_name(spec.dims)
    if not all(name in files for name in names):
        return False
    head, embedding = (files[name].get_tensor(name) for name in names)
    return head.shape == embedding.shape and not torch.equal(head, embedding)
