"""Device code, the plan that deals tiles to programs, and the parameters of each kernel."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _make_way() -> None:
    """Python in a clone's root finds this folder when transformers asks for Hugging Face's `kernels` package."""
    elsewhere = [entry for entry in sys.path if not Path(entry, "kernels", "hopper").is_dir()]
    if (spec := PathFinder.find_spec("kernels", elsewhere)) and spec.loader:
        sys.modules["kernels"] = theirs = module_from_spec(spec)
        spec.loader.exec_module(theirs)


if __name__ == "kernels":
    _make_way()
