"""Holds the device code of both monokernels, the plan that assigns tiles to CTAs, and each kernel's parameters."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _make_way() -> None:
    """Replace this module with Hugging Face's `kernels` package, if that is installed.

    When Python runs in the root of a clone, transformers' `import kernels` finds this folder first.
    """
    elsewhere = [entry for entry in sys.path if not Path(entry, "kernels", "hopper").is_dir()]
    if (spec := PathFinder.find_spec("kernels", elsewhere)) and spec.loader:
        sys.modules["kernels"] = theirs = module_from_spec(spec)
        spec.loader.exec_module(theirs)


if __name__ == "kernels":
    _make_way()
