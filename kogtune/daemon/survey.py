"""Finds each want's key, tuning and need for memory. It loads no weights, and opens no context on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

from kogtune.daemon.due_jobs import Finding, Survey, Want
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.parallel.devices import opening_gpus
from kogtune.engine.tuning.selection import Tunings
from kogtune.probes.identity import Device, host_devices, identify, locator
from kogtune.probing import usable_probe
from kogtune.tuner.tune import workload_for

_PROCESS_BYTES = 768 << 20  # a CUDA context or torch itself, in each of a job's two processes
_LEAST_LAYERS = 2  # with one, no layer's stream follows another's


def survey(wants: Sequence[Want], store: Store) -> Survey:
    store.current_tunings()  # a damaged store is an error here, where an engine would start on defaults
    with opening_gpus():
        devices = dict.fromkeys(host_devices())
    by_uuid = {device.uuid: device for device in (*devices, identify("cpu"))}
    findings, problems = {}, {}
    for want in wants:
        try:
            target = _target(want, by_uuid, store)
            findings[want] = _finding(want, target, store)
            devices |= dict.fromkeys(target.placement.devices)
        except KogtuneError as error:
            problems[want] = str(error)
    return Survey(tuple(locator(it) for it in devices if not usable_probe(it, store)), findings, problems)


def options_for(want: Want) -> Options:
    return Options(want.model, want.device, want.backend, want.dtype, want.max_context, want.devices, prefer_cache=True)


def _target(want: Want, by_uuid: dict[str, Device], store: Store) -> Target:
    options = options_for(want)
    if want.uuids:
        if hidden := next((uuid for uuid in want.uuids if uuid not in by_uuid), None):
            raise KogtuneError(f"an engine runs it on GPU {hidden}, which the daemon can't see")
        options = replace(options, devices=[by_uuid[uuid].address for uuid in want.uuids])
    return Tunings(resolve(options, check_memory=False), store).target


def _finding(want: Want, target: Target, store: Store) -> Finding:
    context = workload_for(target, want.context).context
    # As in a job: a config that only the full context's cache crowds out would otherwise be due for ever.
    placement = replace(target.placement, max_context=context)
    target = replace(target, placement=placement, candidates=(target.backend,))
    devices = ",".join(placement.addresses)
    return Finding(
        want=Want(want.model, None, devices, target.backend.name, placement.spec.dtype, context, context),
        key=target.key(context),
        devices=tuple(map(locator, placement.distinct_devices)),
        driver=placement.device.driver,
        tuning=Tunings(target, store).choose(context).tuning,
        needed_bytes={layers: _job_bytes(target, layers) for layers in (None, *_fewer_layers(target))},
    )


def _fewer_layers(target: Target) -> list[int]:
    """Powers of two, so that a little more or less memory goes on with the same search."""
    dims = target.placement.spec.dims
    least = max(_LEAST_LAYERS, 2 * dims.delay.layers if dims.delay else 0)
    return [1 << power for power in reversed(range(dims.layers.bit_length())) if least <= 1 << power < dims.layers]


def _job_bytes(target: Target, layers: int | None) -> int:
    spec, context = target.placement.spec, target.placement.max_context
    placement = replace(target.placement, spec=(spec := spec.with_layers(layers) if layers else spec))
    engine = needed_bytes(placement, target.backend.copied_bytes(spec, placement.device), context)
    # The accuracy check has an fp32 cache, and widens one matrix at a time. The allocator may keep two.
    check = context * bytes_per_position(spec, 4) + 2 * 4 * max(matrix.parameters for matrix in spec.dims.matrices)
    return (engine + check // placement.sharding.ranks) * placement.crowding + 2 * _PROCESS_BYTES
