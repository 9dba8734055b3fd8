"""Runs trials on a Ray cluster, with an actor for each GPU."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from kogtune.db.records import Parameters, StoredProbe, Trial, utc_now
from kogtune.db.store import Store
from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.worker import Worker
from kogtune.probes.identity import Device, host_devices, identify
from kogtune.probes.measure import measure
from kogtune.probes.results import Measurements
from kogtune.probing import Probe, usable_probe
from kogtune.tuner.pool import Site
from kogtune.tuner.ray_client import import_ray, joined, wait_for
from kogtune.tuner.sites import Sites, Work, batch_size, is_idle

log = logging.getLogger("kogtune")

_START_TIMEOUT_S, _PROBE_TIMEOUT_S = 180, 600


@dataclass(frozen=True)
class _Description:
    cores: int
    device: Device
    kernels: dict[str, str]  # each backend's version
    is_idle: bool


class _Actor:
    """Owns one device of a node. Its trials run in a child process, so that a bad config doesn't end the actor."""

    def __init__(self) -> None:
        self._device, self._opened = host_devices()[0], ExitStack()

    def describe(self) -> _Description:
        kernels = {name: backend.version() for name, backend in BACKENDS.items()}
        return _Description(identify("cpu").hardware.units, self._device, kernels, is_idle(self._device))

    def probe(self) -> Measurements:
        with closing(Worker(_probe_entry)) as worker:  # so that the actor holds no GPU memory
            return worker.call(_PROBE_TIMEOUT_S, self._device, True)

    def open(self, work: Work, sharers: int) -> None:
        self._executor = self._opened.enter_context(work.on(self._device).executor(sharers=sharers))

    def start_batch(self, batch: Sequence[Parameters]) -> None:
        self._trials = self._executor.try_batch(batch)

    def next_trial(self) -> Trial:
        return next(self._trials)

    def run(self, config: Parameters) -> Trial:
        return self._executor.run(config)

    def check(self, config: Parameters) -> Trial:
        return self._executor.check(config)

    def close(self) -> None:
        self._opened.close()


def _probe_entry() -> Callable[[Device, bool], Measurements]:
    return measure


@dataclass(frozen=True)
class _Remote:
    name: str
    actor: Any
    description: _Description
    sharers: int  # the actors on its node


class _RemoteExecutor:
    """An actor, as an `Executor`."""

    def __init__(self, remote: _Remote, work: Work, target: Target) -> None:
        self._remote, self._actor, self._work = remote, remote.actor, work
        self.batch_size = batch_size(target, remote.description.cores, remote.sharers)

    def __enter__(self) -> Self:
        self._opening = self._actor.open.remote(self._work, self._remote.sharers)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_exception: object) -> None:
        if kind is None:
            self._actor.close.remote()  # an actor takes its calls in order, so the next search needn't wait for this
        else:
            import_ray().kill(self._actor)  # it may be in the middle of a trial

    def try_batch(self, batch: Sequence[Parameters]) -> Iterator[Trial]:
        wait_for(self._opening)
        self._actor.start_batch.remote(batch)
        for _ in batch:
            yield wait_for(self._actor.next_trial.remote())

    def run(self, config: Parameters) -> Trial:
        return self._call(self._actor.run, config)

    def check(self, config: Parameters) -> Trial:
        return self._call(self._actor.check, config)

    def _call(self, method: Any, config: Parameters) -> Trial:
        wait_for(self._opening)
        trial: Trial = wait_for(method.remote(config))
        return trial


class Cluster(Sites):
    """The free devices of the cluster that `connected` has joined: its GPUs, or its nodes' CPUs if it has none."""

    def __init__(self, remotes: Sequence[_Remote]) -> None:
        self._remotes = remotes

    def options_to_tune(self, options: Options, store: Store) -> Iterator[Options]:
        """Yield the options of a search for each kind of hardware, and have the hardware probed if need be.

        They hold the model's dimensions and formats, so that no worker needs its checkpoint.
        """
        kinds: dict[str, list[_Remote]] = {}
        for remote in self._remotes:
            kinds.setdefault(remote.description.device.hardware.key, []).append(remote)
        searches = 0
        for remotes in kinds.values():
            whole = resolve(replace(options, device=remotes[0].description.device, layers=None), check_memory=False)
            for remote in remotes:
                if mismatch := _mismatch(remote, whole):
                    log.warning("Leaving out %s: %s.", remote.name, mismatch)
            usable = (remote for remote in remotes if not _mismatch(remote, whole))
            if first := next((remote for remote in usable if _has_probe(remote, store)), None):
                searches += 1
                dimensions = whole.source.config, whole.placement.spec
                yield replace(options, device=first.description.device, dimensions=dimensions)
        if not searches:
            raise KogtuneError("no worker of the cluster can run this search; install the same kogtune on every node")

    def for_search(self, work: Work, target: Target) -> list[Site]:
        kind = target.placement.device.hardware
        remotes = (it for it in self._remotes if it.description.device.hardware == kind and not _mismatch(it, target))
        return [Site(it.name, (it.description.device,), _RemoteExecutor(it, work, target)) for it in remotes]


@contextmanager
def connected(address: str) -> Iterator[Cluster]:
    """Join a cluster, and take its free devices."""
    with joined(address):
        if not (remotes := list(_free_devices())):
            raise KogtuneError("the cluster has no free device that can run kogtune")
        yield Cluster(remotes)


def _free_devices() -> Iterator[_Remote]:
    """Ask Ray for an actor on every device, and yield those that it places and that are idle."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray = import_ray()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    resource = "GPU" if any(node["Resources"].get("GPU") for node in nodes) else "CPU"
    free_gpus, actor_class, asked = int(ray.available_resources().get("GPU", 0)), ray.remote(_Actor), {}
    for node in nodes:
        amount, on_node = int(node["Resources"].get(resource, 0)), NodeAffinitySchedulingStrategy(node["NodeID"], False)
        needs = (
            [{"num_gpus": 1, "num_cpus": 0}] * amount if resource == "GPU" else [{"num_cpus": amount}] * bool(amount)
        )
        for number, need in enumerate(needs):
            actor = actor_class.options(scheduling_strategy=on_node, **need).remote()
            name = f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]}, worker {number})"
            asked[actor.describe.remote()] = name, actor, len(needs)
    expected = min(free_gpus, len(asked)) if resource == "GPU" else len(asked)
    answered = ray.wait(list(asked), num_returns=expected, timeout=_START_TIMEOUT_S)[0] if expected else []
    for answer, (name, actor, sharers) in asked.items():
        try:
            if answer not in answered:
                raise KogtuneError("Ray has given its device to other work")
            if not (description := wait_for(answer)).is_idle:
                raise KogtuneError("its GPU is in use, or doesn't report that it is idle")
            yield _Remote(name, actor, description, sharers)
        except KogtuneError as error:
            log.warning("Leaving out %s: %s.", name, error)
            ray.kill(actor)


def _mismatch(remote: _Remote, target: Target) -> str | None:
    ours, theirs = target.backend.version(), remote.description.kernels.get(target.backend.name)
    return None if theirs == ours else f"its kernel version is {theirs}, not {ours}"


def _has_probe(remote: _Remote, store: Store) -> bool:
    """Have the worker probe its device, unless the store has a probe of its kind. Return whether it now has."""
    if not usable_probe(device := remote.description.device, store):
        log.info("Probing %s on %s.", device.name, remote.name)
        try:
            result = Probe(device, wait_for(remote.actor.probe.remote())).to_json()
        except KogtuneError as error:
            log.warning("The probe on %s failed: %s.", remote.name, error)
            return False
        store.import_rows([StoredProbe(device.hardware.key, device.driver, result, utc_now())], [])
    return usable_probe(device, store) is not None
