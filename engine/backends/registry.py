"""The backends, by name."""

from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.backends.torch_backend import TorchBackend

# In order of preference on an H100 or H200, unless tunings show that another is faster.
MONOKERNELS: tuple[type[MonokernelBackend[Any]], ...] = HopperBackend, PortableBackend
BACKENDS: dict[str, type[Backend[Any]]] = {backend.name: backend for backend in MONOKERNELS}
BACKENDS[TorchBackend.name] = TorchBackend
