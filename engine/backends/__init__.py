"""Ways to decode, behind one interface."""

from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.plain import TorchBackend
from kogtune.engine.backends.portable import PortableBackend

# On a GPU, fastest first.
BACKENDS: dict[str, type[Backend[Any]]] = {backend.name: backend for backend in (HopperBackend, PortableBackend, TorchBackend)}
