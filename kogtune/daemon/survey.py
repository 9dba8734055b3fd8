"""Finds each deployment's key, current tuning and memory need, without loading weights or opening a CUDA context."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kogtune import probing
from kogtune.daemon.due_jobs import Deployment, DeploymentState, Survey
from kogtune.db.confirmations import ConfirmationFile
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.stand_in import can_stand_in
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.parallel.devices import opening_gpus
from kogtune.engine.tuning.selection import Tunings
from kogtune.fleet.shared_folder import Card
from kogtune.probes.identity import Device, host_devices, identify, locator
from kogtune.probes.results import Bandwidth
from kogtune.tuner.workloads import workload_for

_PROCESS_BYTES = 768 << 20  # a CUDA context or torch itself, in each of a job's two processes


def survey(deployments: Sequence[Deployment], store: Store) -> Survey:
    """Return the state or error of each deployment, and the devices that have no usable probe."""
    stored = store.all_tunings()  # raises if the store is damaged, which `Tunings` would hide by using the defaults
    with opening_gpus():
        devices = dict.fromkeys(host_devices())
    by_uuid = {device.uuid: device for device in (*devices, identify("cpu"))}
    states, problems = {}, {}
    for deployment in deployments:
        try:
            target = _target(deployment, by_uuid, store)
            state = _deployment_state(deployment, target, store)
            history = (dated for dated in stored if dated.record.key.without_kernel() == state.key.without_kernel())
            states[deployment] = replace(state, history=tuple(history))
            devices |= dict.fromkeys(target.placement.devices)
        except KogtuneError as error:
            problems[deployment] = str(error)
    unprobed = tuple(locator(it) for it in devices if not probing.usable_probe(it, store))
    return Survey(unprobed, states, problems, tuple(_cards(devices, store)))


def options_for(deployment: Deployment) -> Options:
    return Options(
        deployment.model,
        deployment.device,
        deployment.backend,
        deployment.dtype,
        deployment.max_context,
        deployment.devices,
        prefer_cache=True,
        max_batch=deployment.max_batch,
        quantize=deployment.quantize,
        revision=deployment.revision,
    )


def _cards(devices: Iterable[Device], store: Store) -> Iterator[Card]:
    probes = probing.history(store, 1)
    for device in devices:
        bandwidth = probes[device.uuid][0].record.found.bandwidth if device.uuid in probes else None
        yield Card(
            address=device.address,
            name=device.name,
            uuid=device.uuid,
            hardware=device.hardware.key,
            driver=device.driver,
            read_gb_per_s=bandwidth.read_gb_per_s if isinstance(bandwidth, Bandwidth) else None,
        )


def _target(deployment: Deployment, by_uuid: dict[str, Device], store: Store) -> Target:
    options = options_for(deployment)
    if deployment.uuids:
        if hidden := next((uuid for uuid in deployment.uuids if uuid not in by_uuid), None):
            raise KogtuneError(f"an engine runs it on GPU {hidden}, which the daemon can't see")
        options = replace(options, devices=[by_uuid[uuid].address for uuid in deployment.uuids])
    target = Tunings(resolve(options, check_memory=False), store).target
    return replace(target.with_rows(target.tuned_batch), candidates=(target.backend,))


def _context(deployment: Deployment, target: Target, store: Store) -> int:
    """Return the context to tune at.

    A batch has one key for all contexts, so unless the settings name one, a retune keeps the context of the last.
    """
    if deployment.context is None and target.tuned_batch > 1 and (last := Tunings(target, store).choose(1).tuning):
        return min(last.context, target.placement.spec.context)
    return workload_for(target, deployment.context).context


def _deployment_state(deployment: Deployment, target: Target, store: Store) -> DeploymentState:
    context = _context(deployment, target, store)
    # Size the KV cache as a job does. Otherwise a winner that doesn't fit beside the full context's cache would be
    # rejected here, and the job would stay due for ever.
    placement = replace(target.placement, max_context=context).with_room_for_a_batch
    target = replace(target, placement=placement)
    devices, backend, dtype = ",".join(placement.addresses), target.backend.name, placement.spec.dtype
    resolved = Deployment(
        deployment.model, None, devices, backend, dtype, context, context, revision=deployment.revision
    )
    choice = Tunings(target, store).choose(context)
    return DeploymentState(
        deployment=replace(resolved, max_batch=placement.max_batch, quantize=deployment.quantize),
        key=target.key(context),
        devices=tuple(map(locator, placement.distinct_devices)),
        driver=placement.device.driver,
        tuning=choice.tuning,
        needed_bytes={layers: _job_bytes(target, layers) for layers in (None, *_fewer_layers(target))},
        card=placement.device.name,
        config_source=choice.source,
        is_confirming=ConfirmationFile(store, target.key(context)).read() is not None,
    )


def _fewer_layers(target: Target) -> list[int]:
    """Return the smaller layer counts that a job may use, largest first.

    They are powers of two, so that a small change in the free memory resumes the same search.
    """
    spec = target.placement.spec
    return [1 << power for power in reversed(range(spec.dims.layers.bit_length())) if can_stand_in(spec, 1 << power)]


def _job_bytes(target: Target, layers: int | None) -> int:
    """Estimate the memory that a tuning of `layers` layers (None for all) needs on each device."""
    spec, context = target.placement.spec, target.placement.max_context
    placement = replace(target.placement, spec=(spec := spec.with_layers(layers) if layers else spec))
    engine = needed_bytes(placement, target.backend.copied_bytes(spec, placement.device), context)
    # The accuracy check has an fp32 KV cache, and casts one matrix or expert at a time. The allocator may keep two.
    check = context * bytes_per_position(spec, 4) + 2 * 4 * max(matrix.parameters for matrix in spec.dims.matrices)
    return (engine + check // placement.sharding.ranks) * placement.crowding + 2 * _PROCESS_BYTES
