"""A whole tuning: probe, search, confirm, store."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from kogtune.db.records import Parameters, Trial, Tuning
from kogtune.db.store import Store
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.cache import bytes_per_position
from kogtune.engine.errors import KogtuneError
from kogtune.engine.startup import Tunings
from kogtune.engine.target import Options, Target, resolve
from kogtune.kernels.common.build import Build
from kogtune.probes.identity import identify
from kogtune.probes.results import Bandwidth, Measurements
from kogtune.probing import stored_or_probed, stored_or_probed_links
from kogtune.tuner import confirm
from kogtune.tuner.lab import Lab
from kogtune.tuner.search import Search, identity
from kogtune.tuner.space import SPACES
from kogtune.tuner.spreading import LinkMatrix, promising_placements
from kogtune.tuner.trial import Rig
from kogtune.workload import Workload

_GPU_WORKLOAD, _CPU_WORKLOAD = Workload(32, 128), Workload(32, 16)
_LEAST_CONTEXT = 4
_MAX_BATCH = 12  # a batch is proposed before any of its results are known
_FINALISTS = 3
_INTERPRETER_GB_PER_S = 0.005

# Told the stage, how much of it is done out of how much, and the best tokens/s so far.
Progress = Callable[[str, int, int, float | None], None]


@dataclass(frozen=True)
class Outcome:
    tuning: Tuning
    devices: list[str]  # the address of each shard's
    promoted: bool  # the winner is not the config that it was up against
    trials: int  # configs tried for this key and context, by earlier runs too
    new_trials: dict[str, int]  # this run's, by outcome


def tune(
    options: Options, store: Store, trials: int, budget_s: float, context: int | None, progress: Progress
) -> Outcome:
    """Try up to `trials` new configs, until `budget_s` has passed. Each is stored as it ends.

    `options` are one of the `contestants`.
    """
    target = Tunings(_resolve(options, context), store).target
    options = replace(options, backend=target.backend.name)
    workload = _workload(target, context)
    target.source.check(target.placement.spec)
    store.check_writable()
    placement = target.placement
    probes = stored_or_probed(placement.device, store)
    reach = LinkMatrix(stored_or_probed_links(placement.distinct_devices, store)).among(placement.devices)
    key = target.key(workload.context)
    history = [trial for trial in store.trials(key) if trial.context == workload.context]
    search = Search(SPACES[key.backend](placement, probes, workload.context, reach), history)
    outcomes: Counter[str] = Counter()

    def keep(trial: Trial) -> None:
        store.add_trial(key, trial)
        search.tell(trial)
        outcomes[trial.outcome] += 1

    with _lab(options, target, workload, probes) as lab:
        _explore(search, lab, trials, budget_s, keep, progress)
        default = asdict(target.backend.default_config(placement))
        choice = Tunings(replace(target, candidates=(target.backend,)), store).choose(workload.context)
        incumbent = asdict(choice.config)
        finalists = [incumbent, default, *(trial.config for trial in search.leaders(_FINALISTS))]
        contenders = _race(finalists, lab, keep, progress)

    winner = confirm.pick(contenders, incumbent)
    default_speed = next((contender.tokens_per_s for contender in contenders if contender.config == default), None)
    name = target.source.name.encode(errors="replace").decode()  # a path may hold bytes that aren't text
    driver, uuids = placement.device.driver, tuple(device.uuid for device in placement.devices)
    tuning = Tuning(key, winner.config, workload.context, winner.tokens_per_s, default_speed, driver, name, uuids)
    store.add_tuning(tuning)
    return Outcome(tuning, placement.addresses, winner.config != incumbent, search.tried, dict(outcomes))


def contestants(options: Options, store: Store, context: int | None, compare: bool) -> list[Options]:
    """What to tune: each promising placement if the devices are open, and with `compare` each backend that can run."""
    if compare and options.backend is not None:
        raise KogtuneError("--compare tunes every backend that can run, so leave out --backend")
    if not compare and not options.devices_are_open:
        return [options]
    targets = [target := _resolve(options, context)]
    if len(target.pool) > 1:
        matrix = LinkMatrix(stored_or_probed_links(target.pool, store))
        targets = promising_placements(target, stored_or_probed(target.placement.device, store), matrix)
    return [
        replace(options, backend=backend, devices=target.placement.addresses if target.pool else options.devices)
        for target in targets
        for backend in ([candidate.name for candidate in target.candidates] if compare else [options.backend])
    ]


def in_use(options: Options, store: Store) -> tuple[str, list[str]]:
    """The backend and devices that an engine takes."""
    target = Tunings(resolve(options, check_memory=False), store).target
    return target.backend.name, target.placement.addresses


def _resolve(options: Options, context: int | None) -> Target:
    return resolve(replace(options, max_context=options.max_context or context or _GPU_WORKLOAD.context))


def _explore(
    search: Search, lab: Lab, trials: int, budget_s: float, keep: Callable[[Trial], None], progress: Progress
) -> None:
    done, deadline = 0, time.monotonic() + budget_s
    progress("Searching", done, trials, None)
    while batch := search.ask(min(lab.batch_size, trials - done)):
        for trial in lab.try_batch(batch):
            keep(trial)
            done += 1
            progress("Searching", done, trials, next((best.tokens_per_s for best in search.leaders(1)), None))
            if time.monotonic() >= deadline:
                return


def _race(
    finalists: list[Parameters], lab: Lab, keep: Callable[[Trial], None], progress: Progress
) -> list[confirm.Contender]:
    results: list[Trial] = []
    total = confirm.ROUNDS * len(set(map(identity, finalists)))

    def run(config: Parameters) -> Trial:
        results.append(trial := lab.run(config))
        if trial.outcome != "ok":
            keep(trial)
        progress("Confirming", len(results), total, None)
        return trial

    if not (contenders := confirm.race(finalists, run)):
        raise KogtuneError(f"no config works; the last one was {results[-1].outcome}: {results[-1].detail}")
    return contenders


def _workload(target: Target, context: int | None) -> Workload:
    usual = _GPU_WORKLOAD if target.placement.device.is_gpu else _CPU_WORKLOAD
    context = context or min(usual.context, target.placement.max_context)
    if context < _LEAST_CONTEXT:
        raise KogtuneError(f"a context of {context} is too short to time; use at least {_LEAST_CONTEXT}")
    target.require_context(context, f"--context {context}")
    new_tokens = min(usual.new_tokens, context - 1)
    return Workload(context - new_tokens, new_tokens)


def _lab(options: Options, target: Target, workload: Workload, probes: Measurements) -> Lab:
    build_for = _builder(target)
    return Lab(
        make_rig=partial(Rig, replace(options, max_context=workload.context), workload),
        build_for=build_for,
        context=workload.context,
        timeout_s=_trial_timeout_s(target, workload, probes),
        batch_size=min(identify("cpu").hardware.units, _MAX_BATCH) if build_for else 1,
    )


def _builder(target: Target) -> Callable[[Parameters], Build] | None:
    backend, placement = target.backend, target.placement
    if placement.device.is_gpu and issubclass(backend, MonokernelBackend):
        return lambda parameters: backend.build(backend.config_type(**parameters), placement)
    return None


def _trial_timeout_s(target: Target, workload: Workload, probes: Measurements) -> float:
    """A minute, and ten times what a trial's three requests should take at the measured bandwidth."""
    prefill_speedup = 64 if target.placement.device.is_gpu else 1
    passes = 3 * (workload.new_tokens + workload.prompt_tokens / prefill_speedup)
    gb_per_s = probes.bandwidth.read_gb_per_s if isinstance(probes.bandwidth, Bandwidth) else 1.0
    if issubclass(target.backend, MonokernelBackend) and not target.placement.device.is_gpu:
        gb_per_s = _INTERPRETER_GB_PER_S
    cache_bytes = workload.context * bytes_per_position(target.placement.spec, 4)
    return 60 + 10 * passes * (target.placement.spec.weight_bytes + cache_bytes) / (gb_per_s * 1e9)
