"""Tunes a model from start to end: probes the device, searches, confirms the winner and stores it."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from kogtune.bench.workload import Workload
from kogtune.db.records import Parameters, Trial, Tuning
from kogtune.db.store import Store
from kogtune.durations import roughly
from kogtune.engine.backends.monokernel import MonokernelBackend, gpu_builder
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.tuning.selection import Tunings
from kogtune.probes.identity import Device
from kogtune.probes.results import Bandwidth, Measurements
from kogtune.probing import stored_or_probed, stored_or_probed_links
from kogtune.tuner import confirm
from kogtune.tuner.multi_gpu import LinkMatrix, promising_placements
from kogtune.tuner.pins import refuse_if_pinned
from kogtune.tuner.pool import Pool
from kogtune.tuner.search import Search, config_key
from kogtune.tuner.sites import MakeRunner, Sites, ThisHost, Work
from kogtune.tuner.space import SPACES
from kogtune.tuner.stand_in import require_stand_in
from kogtune.tuner.trial import TrialRunner

log = logging.getLogger("kogtune")

_GPU_WORKLOAD, _CPU_WORKLOAD = Workload(32, 128), Workload(32, 16)
_BATCHED_WORKLOAD = Workload(896, 128)  # a batch has one config for all contexts, so attention must weigh in its trials
_MIN_CONTEXT = 4
_FINALISTS = 3
_INTERPRETER_GB_PER_S = 0.005
_UNPACKING_BYTES = 16  # for each weight: its value and its scale in fp32, written and then read

# Called with the stage's name, its finished and total steps, and the best tokens/s so far.
Progress = Callable[[str, int, int, float | None], None]


@dataclass(frozen=True)
class TuneResult:
    """The stored winner of one run of `tune`, and what the run did."""

    tuning: Tuning
    devices: list[str]  # the address of each rank's device
    card: str  # the devices' product name
    promoted: bool  # whether the winner replaced the config that was in use
    trials: int  # configs tried for this key and context, including those of earlier runs
    new_trials: dict[str, int]  # this run's trials, counted by outcome


def tune(
    options: Options,
    store: Store,
    trials: int,
    budget_s: float,
    context: int | None,
    progress: Progress | None,
    sites: Sites | None = None,
    resume: bool = False,
) -> TuneResult:
    """Try up to `trials` new configs within `budget_s`, then confirm and store the winner.

    Each trial is stored as it ends. `options` come from `options_to_tune`. If they set `layers`, the trials run on that
    smaller model and are stored under its key, but the winner is stored for the whole model. With `resume`, the trials
    stored since the last winner count towards `trials`. By default the trials run on this host.
    """
    options = _with_tuned_batch(options)
    whole = Tunings(_resolve(replace(options, layers=None), context, check_memory=not options.layers), store).target
    whole, options = replace(whole, candidates=(whole.backend,)), replace(options, backend=whole.backend.name)
    if options.layers:
        require_stand_in(whole.placement.spec, options.layers)
    target = _resolve(options, context) if options.layers else whole
    workload, placement, progress = workload_for(target, context), target.placement, progress or (lambda *_: None)
    target.source.check(placement.spec)
    store.check_writable()
    key, winners_key = target.key(workload.context), whole.key(workload.context)
    refuse_if_pinned(store, whole, workload.context)
    search, probes = _resumed_search(target, workload, store)
    since = next((dated.recorded_at for dated in store.all_tunings() if dated.record.key == winners_key), None)
    recent = [trial for trial in store.trials(key, after=since) if trial.context == workload.context]
    outcomes: Counter[str] = Counter()

    def record(trial: Trial) -> None:
        store.add_trial(key, trial)
        search.tell(trial)
        recent.append(trial)
        outcomes[trial.outcome] += 1

    default = asdict(target.backend.default_config(placement))
    with Pool((sites or ThisHost()).for_search(_work(options, target, workload, probes), target), default) as pool:
        _run_search(search, pool, trials - resume * len(recent), budget_s, record, progress)
        incumbent = asdict(Tunings(whole, store).choose(workload.context).config)
        # If the GPU has slowed down, older trials look unfairly fast. So the best recent trial is a finalist too.
        fastest = *search.best_trials(_FINALISTS), *search.best_trials(1, among=recent)
        challengers = [default, *(trial.config for trial in fastest)]
        _announce_confirmation([incumbent, *challengers], fastest, workload.new_tokens * target.tuned_batch)
        (winner, timed), site = pool.on_one_site(partial(_confirm, incumbent, challengers, record, progress))
    if options.layers and (build_for := gpu_builder(whole.backend, whole.placement)):
        build_for(winner.config).compile()

    tuning = Tuning(
        key=winners_key,
        config=winner.config,
        context=workload.context,
        tokens_per_s=winner.tokens_per_s,
        default_tokens_per_s=next((it.tokens_per_s for it in timed if it.config == default), None),
        driver=site.devices[0].driver,
        model_name=target.source.name.encode(errors="replace").decode(),  # a path may hold bytes that aren't text
        devices=tuple(device.uuid for device in site.devices),
        layers=options.layers,
    )
    with store.transaction():
        refuse_if_pinned(store, whole, workload.context)
        store.add_tuning(tuning)
    return TuneResult(
        tuning, placement.addresses, placement.device.name, winner.config != incumbent, search.tried, dict(outcomes)
    )


def check_tuning(
    tuning: Tuning, options: Options, store: Store, context: int | None, make_runner: MakeRunner = TrialRunner
) -> Tuning | str:
    """Run a trial of another host's tuning. Return it as it is measured here, or else the reason why it fails."""
    whole = _resolve(replace(options, layers=None), context, check_memory=False)
    if objection := whole.backend.objection(tuning.config, whole.placement):
        return objection
    target = _resolve(options, context)
    workload, placement = workload_for(target, context), target.placement
    work = _work(options, target, workload, stored_or_probed(placement.device, store))
    default = asdict(target.backend.default_config(placement))
    with replace(work, make_runner=make_runner).executor(target) as executor:
        [trial] = executor.try_batch([tuning.config])
        if not trial.tokens_per_s:
            return f"its trial ended as {trial.outcome} ({trial.detail})"
        [of_default] = [trial] if default == tuning.config else executor.try_batch([default])  # a rollback needs it
    return replace(
        tuning,
        context=workload.context,
        tokens_per_s=trial.tokens_per_s,
        default_tokens_per_s=of_default.tokens_per_s,
        driver=placement.device.driver,
        devices=tuple(device.uuid for device in placement.devices),
        layers=options.layers,
    )


def options_to_tune(options: Options, store: Store, context: int | None, compare: bool) -> list[Options]:
    """Return the options for each search to run.

    There is one for each promising placement with `--devices auto`, and with `compare` one for each backend that can
    run there.
    """
    if compare and options.backend is not None:
        raise KogtuneError("--compare tunes every backend that can run, so leave out --backend")
    if options.layers and (compare or options.devices_are_open):
        raise KogtuneError("--compare and --devices auto choose by the whole model's speed, so leave out --layers")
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


def engine_choice(options: Options, store: Store) -> tuple[str, list[str]]:
    """Return the backend and devices that an engine with these options would use."""
    target = Tunings(resolve(options, check_memory=False), store).target
    return target.backend.name, target.placement.addresses


def _with_tuned_batch(options: Options) -> Options:
    """Return the options with the batch size that their backend is tuned at."""
    if options.max_batch == 1:
        return options
    return replace(options, max_batch=resolve(options, check_memory=False).tuned_batch)


def _resolve(options: Options, context: int | None, check_memory: bool = True) -> Target:
    usual = _GPU_WORKLOAD if options.max_batch == 1 else _BATCHED_WORKLOAD
    is_local = not isinstance(options.device, Device)  # another host checks its own memory as it loads
    return resolve(
        replace(options, max_context=options.max_context or context or usual.context), check_memory and is_local
    )


def _resumed_search(target: Target, workload: Workload, store: Store) -> tuple[Search, Measurements]:
    """Return a search that knows the stored trials of this key and context, and the probe that it is based on."""
    placement, key = target.placement, target.key(workload.context)
    probes = stored_or_probed(placement.device, store)
    link = LinkMatrix(stored_or_probed_links(placement.distinct_devices, store)).worst_link(placement.devices)
    history = [trial for trial in store.trials(key) if trial.context == workload.context]
    return Search(SPACES[key.backend](placement, probes, workload.context, link), history), probes


def _run_search(
    search: Search,
    pool: Pool,
    trials: int,
    budget_s: float,
    record: Callable[[Trial], None],
    progress: Progress,
) -> None:
    progress("Searching", 0, trials, None)
    for done, trial in enumerate(pool.search(search.ask, max(trials, 0), time.monotonic() + budget_s), 1):
        record(trial)
        progress("Searching", done, trials, next((best.tokens_per_s for best in search.best_trials(1)), None))


def _announce_confirmation(finalists: list[Parameters], trials: Sequence[Trial], run_tokens: int) -> None:
    """Log how long the confirmation will take, or on a slow device a short --budget would seem to be ignored."""
    runs = confirm.ROUNDS * len(set(map(config_key, finalists)))
    fastest = max((trial.tokens_per_s or 0 for trial in trials), default=0)
    at_least = f", which will take at least {roughly(max(runs * run_tokens / fastest, 1))}" if fastest else ""
    log.info("The search is done. Confirming the winner in %d runs%s. That time is outside --budget.", runs, at_least)


def _confirm(
    incumbent: Parameters,
    challengers: list[Parameters],
    record: Callable[[Trial], None],
    progress: Progress,
    run_trial: confirm.Run,
) -> tuple[confirm.Finalist, list[confirm.Finalist]]:
    """Time the finalists again. Return the winner, and every finalist that ran without a failure."""
    finalists, results = [incumbent, *challengers], list[Trial]()
    first_runs = confirm.ROUNDS * len(set(map(config_key, finalists)))

    def run(config: Parameters) -> Trial:
        results.append(trial := run_trial(config))
        if trial.outcome != "ok":
            record(trial)
        done = len(results)
        progress("Confirming", done, first_runs + (done > first_runs) * 2 * confirm.RETEST_ROUNDS, None)
        return trial

    if not (timed := confirm.time_interleaved(finalists, run)):
        raise KogtuneError(f"no config works; the last trial ended as {results[-1].outcome}: {results[-1].detail}")
    return confirm.pick_winner(timed, incumbent, run), timed


def workload_for(target: Target, context: int | None) -> Workload:
    """Return the request that trials time, which ends at `context`, or at the default context if that is None."""
    on_gpu = _GPU_WORKLOAD if target.tuned_batch == 1 else _BATCHED_WORKLOAD
    usual = on_gpu if target.placement.device.is_gpu else _CPU_WORKLOAD
    context = context or min(usual.context, target.placement.max_context)
    if context < _MIN_CONTEXT:
        raise KogtuneError(f"a context of {context} is too short to time; use at least {_MIN_CONTEXT}")
    target.require_context(context, f"--context {context}")
    new_tokens = min(usual.new_tokens, context - 1)
    return Workload(context - new_tokens, new_tokens)


def _work(options: Options, target: Target, workload: Workload, probes: Measurements) -> Work:
    return Work(replace(options, max_context=workload.context), workload, _trial_timeout_s(target, workload, probes))


def _trial_timeout_s(target: Target, workload: Workload, probes: Measurements) -> float:
    """Return a minute plus ten times what a trial's three requests should take at the probed bandwidth.

    Every expert counts in every step. That leaves time for a batch, and for the reference that such a trial may run.
    """
    prefill_speedup = 64 if target.placement.device.is_gpu else 1
    passes = 3 * (workload.new_tokens + workload.prompt_tokens / prefill_speedup)
    gb_per_s = probes.bandwidth.read_gb_per_s if isinstance(probes.bandwidth, Bandwidth) else 1.0
    if issubclass(target.backend, MonokernelBackend) and not target.placement.device.is_gpu:
        gb_per_s = _INTERPRETER_GB_PER_S
    spec = target.placement.spec
    step_bytes = spec.weight_bytes + target.tuned_batch * workload.context * bytes_per_position(spec, 4)
    if spec.dims.packed and not gpu_builder(target.backend, target.placement):
        step_bytes += _UNPACKING_BYTES * spec.parameters  # only a compiled monokernel unpacks in registers
    return 60 + 10 * passes * step_bytes / (gb_per_s * 1e9)
