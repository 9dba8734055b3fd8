"""The public Python interface."""

import os
from collections.abc import Sequence

import torch

from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.runtime.decoder import Decoder
from kogtune.engine.runtime.reply import Reply, Stream
from kogtune.engine.tuning.device_locks import loading

__all__ = ["Engine", "KogtuneError", "Reply", "Stream"]


class Engine(Decoder):
    """A model, loaded with the best config that the store has for this device. It follows the store as it changes.

    Args:
        model: a Hugging Face id, a checkpoint folder, or `shape:NAME`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        backend: "hopper", "portable" or "torch". By default the fastest that can run.
        dtype: "bfloat16", "float16" or "float32". By default the checkpoint's.
        max_context: caps the KV cache. By default the model's own context, cut to what fits.
        db: the store. By default `KOGTUNE_DB`, else a file in the user's data folder.
        devices: in place of `device`, those to spread the model over, such as `[0, 1]`. One that is named twice is
            shared. With "auto", the store's fastest choice of this host's GPUs, or else the fewest that hold the model.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | torch.device | None = None,
        backend: str | None = None,
        dtype: str | torch.dtype | None = None,
        max_context: int | None = None,
        db: str | os.PathLike[str] | None = None,
        devices: str | Sequence[str | int | torch.device] | None = None,
    ) -> None:
        store = Store(db)
        with loading(store.folder):
            super().__init__(resolve(Options(model, device, backend, dtype, max_context, devices)), store)
