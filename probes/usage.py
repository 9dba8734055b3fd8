"""Read how busy a device is. This needs neither torch nor a CUDA context, so the daemon can poll it cheaply."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import psutil

from kogtune.probes import amd, nvidia
from kogtune.probes.readings import Locator, Usage

CGROUP = Path("/sys/fs/cgroup")


def watching_usage(device: Locator) -> AbstractContextManager[Callable[[], Usage]]:
    """Yield a function that reads the device's usage."""
    if not device.is_gpu:
        return nullcontext(lambda: Usage(free_bytes=host_free_bytes()))
    return (amd.watching_usage if device.is_amd else nvidia.watching_usage)(device)


def host_free_bytes() -> int:
    """Return the available host memory, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or its limit is "max"
        limit = int((CGROUP / "memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available
