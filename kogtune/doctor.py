"""Checks that this host can run and tune kogtune, and says how to cure each fault. It changes nothing in the store."""

import os
import platform
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch
import triton

from kogtune.bench.workload import Workload
from kogtune.daemon.monitor import interference, usage_reader
from kogtune.db.records import StoreError
from kogtune.db.store import Store
from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel.devices import find_device
from kogtune.engine.tuning.device_locks import engine_locks
from kogtune.engine.worker import Crashed, Hung, Worker
from kogtune.probes.identity import Device, identify, locator
from kogtune.tuner.trial import TrialRunner
from kogtune.version import installed_version

Result = Literal["ok", "warn", "fail"]

_MODEL, _LAYERS, _WORKLOAD = "shape:smollm2-135m", 2, Workload(32, 16)
_KERNEL_TIMEOUT_S = 45  # with Python's imports, the command then ends in about a minute at worst
_PACKAGES = "kogtune", "torch", "triton", "transformers", "duckdb"


@dataclass(frozen=True)
class Check:
    name: str
    result: Result
    detail: str  # what was found
    advice: str | None = None  # the cure, unless the result is "ok"


def versions() -> dict[str, str | None]:
    """Return the software that a bug report should name."""
    found: dict[str, str | None] = {"system": platform.platform(), "python": platform.python_version()}
    found |= {package: installed_version(package) for package in _PACKAGES}
    found |= {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return found | {f"{name} backend": backend.version() for name, backend in BACKENDS.items()}


def run_checks(store: Store) -> list[Check]:
    """Run every check. Each GPU runs a kernel, or the CPU does if no GPU works."""
    driver, gpus = _check_driver()
    severity: Result = "warn" if driver.result == "warn" else "fail"  # only a GPU needs Triton's tools
    checks = [driver, _check_compiler(severity), _check_headers(severity), _check_cache(severity), _check_store(store)]
    checks += [_check_idle(gpu, store) for gpu in gpus]  # before this command's own kernels make them busy
    with ThreadPoolExecutor(len(devices := gpus or [identify("cpu")])) as pool:
        return [*checks, *pool.map(_check_kernel, devices)]


def _check_driver() -> tuple[Check, Sequence[Device]]:
    try:
        gpus = [find_device(index) for index in range(torch.cuda.device_count())]
    except KogtuneError as error:
        cause, _, advice = str(error).rpartition("; ")
        return Check("driver", "fail", cause, advice), []
    if gpus:
        cards = ", ".join(f"{gpu.address} is {gpu.name} ({gpu.hardware.architecture})" for gpu in gpus)
        return Check("driver", "ok", f"version {gpus[0].driver or 'unknown'}; {cards}"), gpus
    advice = "if there is one, install its driver, and give a container access to it"
    if not torch.version.cuda and not torch.version.hip:
        advice = "this build of torch has no GPU support; install its CUDA or ROCm build"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        advice = "CUDA_VISIBLE_DEVICES may hide it; unset that"
    return Check("driver", "warn", "torch sees no GPU, so models run on the much slower CPU", advice), []


def _check_compiler(severity: Result) -> Check:
    """Look for the C compiler as Triton does."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if path := next(filter(None, map(shutil.which, names)), None):
        return Check("compiler", "ok", path)
    detail = f"Triton needs a C compiler for a GPU, and there is no {' or '.join(names)}"
    return Check("compiler", severity, detail, "install gcc, or set CC to a compiler")


def _check_headers(severity: Result) -> Check:
    if (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        return Check("headers", "ok", str(header))
    package = f"python{sysconfig.get_python_version()}-dev"
    return Check(
        "headers", severity, f"Triton needs {header} for a GPU", f"install Python's headers, such as {package}"
    )


def _check_cache(severity: Result) -> Check:
    if obstacle := _unwritable(folder := Path(triton.knobs.cache.dir)):
        detail = f"Triton keeps compiled kernels in {folder}, and {obstacle}"
        return Check("cache", severity, detail, "set TRITON_CACHE_DIR to a writable folder")
    return Check("cache", "ok", str(folder))


def _check_store(store: Store) -> Check:
    """Only read the store, because a write would migrate it."""
    try:
        count = len(store.current_tunings())
    except StoreError as error:
        return Check("store", "fail", str(error), "restore it from a copy, or name another with --db")
    obstacle = _unwritable(store.folder.parent) or _unwritable(store.folder)
    if obstacle or (store.exists() and not os.access(store.path, os.W_OK)):
        detail = f"nothing can be tuned, as {obstacle or f'{store.path} is read-only'}"
        return Check("store", "warn", detail, "make it writable, or name another store with --db")
    return Check("store", "ok", f"{store.path}; tunings: {count}" if store.exists() else f"{store.path} can be made")


def _unwritable(folder: Path) -> str | None:
    """Return why no file can be made in a folder that may not exist yet, or None."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not os.path.isdir(nearest):
        return f"{nearest} is not a folder"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"{nearest} is read-only"


def _check_idle(gpu: Device, store: Store) -> Check:
    """Ask the daemon's question. Engines of this store may hold the GPU."""
    locks = engine_locks(store.folder, gpu.uuid) if os.path.isdir(store.folder) else None
    with usage_reader([locator(gpu)]) as read:
        [usage] = read()
    name = f"idle {gpu.address}"
    if not (reason := interference(usage, locks.engine_count() if locks else 0, own_processes=0)):
        return Check(name, "ok", "the daemon can tell that it is idle")
    advice = "run this again when nothing else uses it, outside MPS, and where the host's processes can be seen"
    if usage.processes is None:
        advice = "install ROCm's amdsmi package" if gpu.is_amd else "use a whole GPU, with NVML's library installed"
    return Check(name, "warn", f"the daemon wouldn't tune now, as it {reason}", f"{advice}; or use `kogtune tune`")


def _check_kernel(device: Device) -> Check:
    """Decode in a worker process, which a kernel may crash or hang."""
    name = f"kernel {device.address}"
    try:
        with closing(Worker(_set_up)) as worker:
            backend, problem = worker.call(_KERNEL_TIMEOUT_S, device.address)
    except Hung as error:
        return Check(name, "fail", str(error), "run this again on a quiet host, and report it if it still hangs")
    except (Crashed, KogtuneError) as error:
        return Check(name, "fail", first_line(error), "cure any fault above, or else report this with --json")
    if problem:
        return Check(
            name, "fail", f"{backend} is wrong: {problem}", "try another --backend, and report this with --json"
        )
    if device.is_gpu and backend == "torch":
        return Check(name, "warn", "only the much slower torch backend runs on this card", "use a newer card")
    return Check(name, "ok", f"the {backend} backend matches the reference")


def _set_up() -> Callable[[str], tuple[str, str | None]]:
    return _decode


def _decode(address: str) -> tuple[str, str | None]:
    """Run a trial of the default config on a small model. Return the backend's name, and any fault."""
    target = resolve(options := Options(_MODEL, address, max_context=_WORKLOAD.context, layers=_LAYERS))
    trial = TrialRunner(options, _WORKLOAD)(asdict(target.backend.default_config(target.placement)), runs=2)
    return target.backend.name, None if trial.outcome == "ok" else trial.detail
