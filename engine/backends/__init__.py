"""Ways to decode, behind one interface."""

from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.plain import TorchBackend

# Fastest first.
BACKENDS: dict[str, type[Backend[Any]]] = {backend.name: backend for backend in (HopperBackend, TorchBackend)}
