from pathlib import Path

import pytest
import triton
from filelock import FileLock

from tests.kernels.builds import BUILDS


@pytest.fixture
def compiled(request):
    """`compiled(build)` returns the compiled kernel. Only a slow test may ask for a build that isn't in BUILDS."""

    def compile_once(build):
        name = next((name for name, listed in BUILDS.items() if listed == build), None)
        if name is None:
            assert request.node.get_closest_marker("slow"), "use a build from BUILDS, or mark the test slow"
            return build.compile()
        # The first xdist worker compiles. The others wait here, and then find the kernel in Triton's cache on disk.
        with FileLock(Path(triton.knobs.cache.dir) / f"kogtune-{name}.lock"):
            return build.compile()

    return compile_once
