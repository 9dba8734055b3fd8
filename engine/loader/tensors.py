"""Opens a checkpoint's safetensors files. Here a "shard" is one of those files, not a rank."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from types import EllipsisType
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.files import ModelFiles
from kogtune.engine.model.settings import typed
from kogtune.engine.model.spec import DType

log = logging.getLogger("kogtune")

FLOAT_TYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_VALUES = 1 << 22  # reading this many costs about as much as parsing a large shard's header again


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an open file. Indexing it reads that part, and `[...]` reads it all."""

    name: str
    path: Path
    file: Any  # it reads with pread, which takes in a whole tensor even for a slice

    @cached_property
    def dtype(self) -> str:
        """The dtype as safetensors names it, such as `BF16` or `F8_E4M3`."""
        return str(self.file.get_slice(self.name).get_dtype())

    @cached_property
    def shape(self) -> list[int]:
        return list(self.file.get_slice(self.name).get_shape())

    def __getitem__(self, index: slice | tuple[slice, ...] | EllipsisType) -> Tensor:
        """Read values. A large tensor's file is mapped anew for each read, and only while the result lives.

        A lasting map would keep every page that was read in the process's resident memory.
        """
        try:
            if prod(self.shape) <= _SMALL_VALUES:
                values: Tensor = self.file.get_tensor(self.name)[index]
            else:
                with safe_open(self.path, "pt") as mapped:
                    values = mapped.get_tensor(self.name)[index]
        except (SafetensorError, OSError) as error:
            raise KogtuneError(f"can't read {self.name} from {self.path} ({first_line(error)})") from None
        return values


class StoredTensors(dict[str, StoredTensor]):
    """A checkpoint's tensors by name."""

    def __init__(self, model: str, tensors: dict[str, StoredTensor]) -> None:
        super().__init__(tensors)
        self.model = model

    def expect(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> StoredTensor:
        """Return a tensor, or raise unless it is there with one of these dtypes and one of these shapes."""
        if (stored := self.get(name)) is None:
            raise KogtuneError(f"{self.model} lacks the tensor {name}; download or save it again")
        if stored.dtype not in dtypes:
            raise KogtuneError(
                f"{name} is stored as {stored.dtype}, but config.json and its quantisation settings imply "
                + " or ".join(dtypes)
            )
        if stored.shape not in map(list, shapes):
            raise KogtuneError(f"{name} has shape {stored.shape}, but config.json implies {list(shapes[0])}")
        return stored


class Shards:
    """A checkpoint's weight files. Nothing is downloaded until they are opened."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._model = files, files.name

    def lists(self, tensor: str) -> bool:
        """Return whether the index names a tensor. With no index, any tensor counts as named."""
        return not self._index or tensor in self._index

    @contextmanager
    def open(self) -> Iterator[StoredTensors]:
        """Open the files. If several hold a tensor, the index decides, because the other copies may be stale."""
        with ExitStack() as stack:
            shards = {name: self._open_shard(name, stack) for name in {*self._index.values()} or [_SINGLE_FILE]}
            contents = {name: set(file.keys()) for name, file in shards.items()}
            copies = Counter(tensor for tensors in contents.values() for tensor in tensors)
            shard_of = {tensor: name for name, tensors in contents.items() for tensor in tensors if copies[tensor] == 1}
            for tensor, name in self._index.items():
                if tensor in copies and tensor not in contents[name]:
                    raise KogtuneError(
                        f"{_INDEX} puts {tensor} in {name}, which lacks it; download {self._model} again"
                    )
                if tensor in copies:
                    shard_of[tensor] = name
            paths = {name: self._files.folder / name for name in shards}
            stored = {tensor: StoredTensor(tensor, paths[name], shards[name]) for tensor, name in shard_of.items()}
            yield StoredTensors(self._model, stored)

    def _open_shard(self, name: str, stack: ExitStack) -> Any:
        try:
            return stack.enter_context(safe_open(self._files.folder / name, "pt", backend="pread"))
        except (SafetensorError, OSError) as error:
            raise KogtuneError(f"can't read {name} of {self._model} ({first_line(error)}); download it again") from None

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
            raise KogtuneError(f"{self._model} lacks {_SINGLE_FILE}; kogtune reads only safetensors weights")
        if index and _SINGLE_FILE not in index.values() and (self._files.folder / _SINGLE_FILE).exists():
            log.warning("Ignoring %s in %s, as %s names other files.", _SINGLE_FILE, self._model, _INDEX)
        return index

    def _complete_index(self) -> dict[str, str]:
        """Return the index's weight map, or {} if there is no index. Raise if a shard that it names is missing."""
        if (content := self._files.read_json(_INDEX)) is None:
            return {}
        index: dict[str, str] = typed(content, "weight_map", dict[str, str], "each tensor's file", file=_INDEX)
        if missing := self._files.missing(sorted(set(index.values()))):
            raise KogtuneError(f"{self._model} lacks the shard {missing[0]}; download it again")
        return index
