"""A whole tuning: probe, search, confirm, store."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from kogtune.bench.workload import Workload
from kogtune.db.lookup import pins
from kogtune.db.records import Parameters, Trial, Tuning
from kogtune.db.store import Store
from kogtune.durations import roughly
from kogtune.engine.backends.monokernel import MonokernelBackend, gpu_builder
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.tuning.selection import Tunings
from kogtune.probes.identity import identify
from kogtune.probes.results import Bandwidth, Measurements
from kogtune.probing import stored_or_probed, stored_or_probed_links
from kogtune.tuner import confirm
from kogtune.tuner.executor import LocalExecutor
from kogtune.tuner.pins import release_command
from kogtune.tuner.search import Search, identity
from kogtune.tuner.space import SPACES
from kogtune.tuner.spreading import LinkMatrix, promising_placements
from kogtune.tuner.trial import TrialRunner

log = logging.getLogger("kogtune")

_GPU_WORKLOAD, _CPU_WORKLOAD = Workload(32, 128), Workload(32, 16)
_LEAST_CONTEXT = 4
_MAX_BATCH = 12  # a batch is proposed before any of its results are known
_FINALISTS = 3
_INTERPRETER_GB_PER_S = 0.005

# Told the stage, how much of it is done out of how much, and the best tokens/s so far.
Progress = Callable[[str, int, int, float | None], None]
MakeRig = Callable[[Options, Workload], TrialRunner]


@dataclass(frozen=True)
class Outcome:
    tuning: Tuning
    devices: list[str]  # the address of each shard's
    promoted: bool  # the winner is not the config that it was up against
    trials: int  # configs tried for this key and context, by earlier runs too
    new_trials: dict[str, int]  # this run's, by outcome


def tune(
    options: Options,
    store: Store,
    trials: int,
    budget_s: float,
    context: int | None,
    progress: Progress | None,
    make_rig: MakeRig = TrialRunner,
    resume: bool = False,
) -> Outcome:
    """Try up to `trials` new configs, until `budget_s` has passed. Each is stored as it ends.

    `options` are one of the `contestants`. If they have `layers`, the trials are that smaller model's, and the winner
    is the whole one's. With `resume`, the trials since the last winner count towards `trials`.
    """
    whole = Tunings(_resolve(replace(options, layers=None), context, check_memory=not options.layers), store).target
    whole, options = replace(whole, candidates=(whole.backend,)), replace(options, backend=whole.backend.name)
    target = _resolve(options, context) if options.layers else whole
    workload, placement, progress = workload_for(target, context), target.placement, progress or (lambda *_: None)
    target.source.check(placement.spec)
    store.check_writable()
    key, winners_key = target.key(workload.context), whole.key(workload.context)
    _refuse_if_pinned(store, whole, workload.context)
    search, probes = _resumed_search(target, workload, store)
    since = next((dated.recorded_at for dated in store.all_tunings() if dated.record.key == winners_key), None)
    recent = [trial for trial in store.trials(key, after=since) if trial.context == workload.context]
    outcomes: Counter[str] = Counter()

    def keep(trial: Trial) -> None:
        store.add_trial(key, trial)
        search.tell(trial)
        recent.append(trial)
        outcomes[trial.outcome] += 1

    with _lab(partial(make_rig, replace(options, max_context=workload.context)), target, workload, probes) as executor:
        _explore(search, executor, trials - resume * len(recent), budget_s, keep, progress)
        default = asdict(target.backend.default_config(placement))
        incumbent = asdict(Tunings(whole, store).choose(workload.context).config)
        # If the card has slowed, older trials keep the lead unfairly. So the best of the recent ones races too.
        leaders = *search.leaders(_FINALISTS), *search.leaders(1, among=recent)
        challengers = [default, *(trial.config for trial in leaders)]
        _announce_confirmation([incumbent, *challengers], leaders, workload)
        winner, contenders = _confirm(incumbent, challengers, executor, keep, progress)
    if options.layers and (build_for := gpu_builder(whole.backend, whole.placement)):
        build_for(winner.config).compile()

    tuning = Tuning(
        key=winners_key,
        config=winner.config,
        context=workload.context,
        tokens_per_s=winner.tokens_per_s,
        default_tokens_per_s=next((it.tokens_per_s for it in contenders if it.config == default), None),
        driver=placement.device.driver,
        model_name=target.source.name.encode(errors="replace").decode(),  # a path may hold bytes that aren't text
        devices=tuple(device.uuid for device in placement.devices),
        layers=options.layers,
    )
    with store.transaction():
        _refuse_if_pinned(store, whole, workload.context)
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


def _resolve(options: Options, context: int | None, check_memory: bool = True) -> Target:
    return resolve(replace(options, max_context=options.max_context or context or _GPU_WORKLOAD.context), check_memory)


def _refuse_if_pinned(store: Store, target: Target, context: int) -> None:
    key = target.key(context)
    if pins(store.current_tunings(key.model), key):
        command = release_command(target.options, store, context)
        raise KogtuneError(f"its config for the context range {key.context_range} is pinned; run `{command}`")


def _resumed_search(target: Target, workload: Workload, store: Store) -> tuple[Search, Measurements]:
    placement, key = target.placement, target.key(workload.context)
    probes = stored_or_probed(placement.device, store)
    reach = LinkMatrix(stored_or_probed_links(placement.distinct_devices, store)).among(placement.devices)
    history = [trial for trial in store.trials(key) if trial.context == workload.context]
    return Search(SPACES[key.backend](placement, probes, workload.context, reach), history), probes


def _explore(
    search: Search,
    executor: LocalExecutor,
    trials: int,
    budget_s: float,
    keep: Callable[[Trial], None],
    progress: Progress,
) -> None:
    done, deadline = 0, time.monotonic() + budget_s
    progress("Searching", done, trials, None)
    while batch := search.ask(min(executor.batch_size, trials - done)):
        for trial in executor.try_batch(batch):
            keep(trial)
            done += 1
            progress("Searching", done, trials, next((best.tokens_per_s for best in search.leaders(1)), None))
            if time.monotonic() >= deadline:
                return


def _announce_confirmation(finalists: list[Parameters], leaders: Sequence[Trial], workload: Workload) -> None:
    """On a slow device it takes longer than a short budget, which would otherwise look ignored."""
    runs = confirm.ROUNDS * len(set(map(identity, finalists)))
    fastest = max((trial.tokens_per_s or 0 for trial in leaders), default=0)
    at_least = f", and takes {roughly(max(runs * workload.new_tokens / fastest, 1))} or more" if fastest else ""
    log.info("The search is over. Confirming the winner in %d runs is outside --budget%s.", runs, at_least)


def _confirm(
    incumbent: Parameters,
    challengers: list[Parameters],
    executor: LocalExecutor,
    keep: Callable[[Trial], None],
    progress: Progress,
) -> tuple[confirm.Contender, list[confirm.Contender]]:
    """The winner, and every finalist that ran well."""
    finalists, results = [incumbent, *challengers], list[Trial]()
    first_race = confirm.ROUNDS * len(set(map(identity, finalists)))

    def run(config: Parameters) -> Trial:
        results.append(trial := executor.run(config))
        if trial.outcome != "ok":
            keep(trial)
        done = len(results)
        progress("Confirming", done, first_race + (done > first_race) * 2 * confirm.REMATCH_ROUNDS, None)
        return trial

    if not (contenders := confirm.race(finalists, run)):
        raise KogtuneError(f"no config works; the last one was {results[-1].outcome}: {results[-1].detail}")
    return confirm.pick(contenders, incumbent, run), contenders


def workload_for(target: Target, context: int | None) -> Workload:
    usual = _GPU_WORKLOAD if target.placement.device.is_gpu else _CPU_WORKLOAD
    context = context or min(usual.context, target.placement.max_context)
    if context < _LEAST_CONTEXT:
        raise KogtuneError(f"a context of {context} is too short to time; use at least {_LEAST_CONTEXT}")
    target.require_context(context, f"--context {context}")
    new_tokens = min(usual.new_tokens, context - 1)
    return Workload(context - new_tokens, new_tokens)


def _lab(
    make_rig: Callable[[Workload], TrialRunner], target: Target, workload: Workload, probes: Measurements
) -> LocalExecutor:
    build_for = gpu_builder(target.backend, target.placement)
    return LocalExecutor(
        make_rig=partial(make_rig, workload),
        build_for=build_for,
        context=workload.context,
        timeout_s=_trial_timeout_s(target, workload, probes),
        batch_size=min(identify("cpu").hardware.units, _MAX_BATCH) if build_for else 1,
    )


def _trial_timeout_s(target: Target, workload: Workload, probes: Measurements) -> float:
    """A minute, and ten times what a trial's three requests should take at the measured bandwidth."""
    prefill_speedup = 64 if target.placement.device.is_gpu else 1
    passes = 3 * (workload.new_tokens + workload.prompt_tokens / prefill_speedup)
    gb_per_s = probes.bandwidth.read_gb_per_s if isinstance(probes.bandwidth, Bandwidth) else 1.0
    if issubclass(target.backend, MonokernelBackend) and not target.placement.device.is_gpu:
        gb_per_s = _INTERPRETER_GB_PER_S
    cache_bytes = workload.context * bytes_per_position(target.placement.spec, 4)
    return 60 + 10 * passes * (target.placement.spec.weight_bytes + cache_bytes) / (gb_per_s * 1e9)
