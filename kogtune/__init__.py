"""A self-tuning monokernel engine that decodes up to eight requests at once."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kogtune.api import Engine, KogtuneError, Reply, Stream

__all__ = ["Engine", "KogtuneError", "Reply", "Stream"]

# Python in a clone's root imports this folder before an installed copy. There, the four subpackages are its siblings.
_ROOT = Path(__file__).parent.parent
if (_ROOT / "kernels" / "hopper").is_dir():
    __path__.append(str(_ROOT))


def __getattr__(name: str) -> object:
    # Imported on first use, so that the store, the compile workers and `--help` don't wait for torch.
    if name in __all__:
        return getattr(import_module("kogtune.api"), name)
    raise AttributeError(f"module 'kogtune' has no attribute {name!r}")
