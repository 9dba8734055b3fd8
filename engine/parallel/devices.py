"""Resolves device names, and checks that a set of devices can run one model together."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations

import torch

from kogtune.engine.errors import KogtuneError, first_line
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.sharding import MAX_LANES, ShardingPlan
from kogtune.probes.identity import Device, are_peers, host_devices, identify, wiring

AUTO = "auto"
_REQUIREMENTS = (
    "its default CUDA 13 build needs driver 580 or later and a card from sm_75 on, "
    "so for an older one install PyTorch's CUDA 12.6 build"
)

DeviceName = str | int | torch.device
DeviceNames = str | Sequence[DeviceName]


def find_device(wanted: DeviceName | Device | None) -> Device:
    """Return the device named `cpu`, `cuda`, `cuda:N` or `N`. None means the current GPU if any, else the CPU.

    A `Device` is returned as it is, since it may be another host's.
    """
    if isinstance(wanted, Device):
        return wanted
    gpus = torch.cuda.device_count()
    address = str(wanted).strip() if wanted is not None else "cuda" if gpus else "cpu"
    if address == "cpu":
        return identify(address)
    if not (match := re.fullmatch(r"cuda(?::(\d{1,9}))?|(\d{1,9})", address)):
        raise KogtuneError(f"{address!r} is not a device; use cpu, cuda or cuda:N")
    with opening_gpus():
        index = int(match[1] or match[2] or (torch.cuda.current_device() if gpus else 0))
        if index >= gpus:
            raise KogtuneError(f"there is no device {address}: torch sees {gpus} GPUs; name another")
        device = identify(f"cuda:{index}")
        _require_torch_kernels(device)
    return device


@contextmanager
def opening_gpus() -> Iterator[None]:
    """Turn a failure to open a GPU into a `KogtuneError` with advice.

    torch counts GPUs through NVML, so a GPU that it has counted may still fail to open.
    """
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        advice = "check its driver" if torch.version.hip else _REQUIREMENTS
        cause = first_line(error).partition(". ")[0]
        raise KogtuneError(f"torch can't use the GPU ({cause}); {advice}, or use --device cpu") from None


def _require_torch_kernels(device: Device) -> None:
    """Raise if the GPU is too old for this build of torch. Such a GPU opens, and then fails at its first kernel."""
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    if built and device.is_gpu and int((architecture := device.hardware.architecture).removeprefix("sm_")) < min(built):
        raise RuntimeError(f"{device.name} is {architecture}, and this build starts at sm_{min(built)}")


def find_devices(wanted: DeviceNames) -> tuple[Device, ...]:
    """Return a device for each name in a list or a comma-separated string. Raise if they can't share a model."""
    names = wanted.split(",") if isinstance(wanted, str) else wanted
    if not isinstance(names, Sequence) or not 1 <= len(names) <= MAX_LANES:
        raise KogtuneError(f"devices must be {AUTO!r}, or a list of 1 to {MAX_LANES} devices such as 0,1")
    found = {name: find_device(name) for name in dict.fromkeys(map(str, names))}
    devices = tuple(found[str(name)] for name in names)
    if problem := mismatch(devices):
        raise KogtuneError(problem)
    return devices


def device_pool() -> tuple[Device, ...]:
    """Return the devices that "auto" chooses from: the host's first device, and all others with the same hardware."""
    with opening_gpus():
        first, *others = host_devices()
        _require_torch_kernels(first)
    return first, *(device for device in others if device.hardware == first.hardware)


def device_counts(dims: Dimensions, pool: Sequence[Device]) -> list[int]:
    """Return the numbers of ranks that the model can be sharded over, up to the size of the pool."""
    return [count for count in range(1, min(len(pool), MAX_LANES) + 1) if not ShardingPlan(dims, count).problem()]


def peer_groups(pool: Sequence[Device], count: int) -> Iterator[tuple[Device, ...]]:
    """Yield groups of `count` devices that can share a model.

    Each device of the pool starts at most one group, which is filled from the devices after it.
    """
    for first in range(len(pool)):
        group: tuple[Device, ...] = ()
        for device in pool[first:]:
            if len(group) < count and not mismatch((*group, device)):
                group += (device,)
        if len(group) == count:
            yield group


def mismatch(devices: Iterable[Device]) -> str | None:
    """Return why these devices can't share a model, or None if they can."""
    for one, other in combinations(dict.fromkeys(devices), 2):
        if one.hardware != other.hardware:
            return f"{one.address} ({one.name}) and {other.address} ({other.name}) differ; name devices of one kind"
        if not are_peers(one, other):
            return (
                f"{one.address} and {other.address} have no peer access, and ranks write into each other's memory; "
                "name GPUs that have it (`kogtune probe` lists the links)"
            )
    return None


def hardware_key(devices: Sequence[Device]) -> str:
    """Return the hardware part of a tuning's key. For several GPUs, it includes the kinds of link between them."""
    links = {wiring(*pair).kind or "unknown" for pair in combinations(dict.fromkeys(devices), 2)}
    key = devices[0].hardware.key
    return json.dumps(json.loads(key) | {"links": sorted(links)}) if links else key
