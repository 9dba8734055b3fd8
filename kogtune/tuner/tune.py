"""Tunes a model from start to end: probes the device, searches, confirms the winner and stores it."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from kogtune.db.confirmations import Confirmation, ConfirmationFile
from kogtune.db.records import Parameters, Tuning
from kogtune.db.store import Store
from kogtune.engine.backends.monokernel import gpu_builder
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.stand_in import require_stand_in
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.tuning.selection import Tunings
from kogtune.probing import stored_or_probed, stored_or_probed_links
from kogtune.tuner.budget import Budget
from kogtune.tuner.executor import SEARCH_RUNS
from kogtune.tuner.multi_gpu import LinkMatrix, promising_placements
from kogtune.tuner.pins import refuse_if_pinned, warn_of_illegal_pins
from kogtune.tuner.pool import Pool
from kogtune.tuner.race import Race
from kogtune.tuner.search_run import SearchRun
from kogtune.tuner.sites import Sites, ThisHost
from kogtune.tuner.workloads import resolve_for_trials, work_for, workload_for

log = logging.getLogger("kogtune")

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
    is_confirmed: bool  # if not, the budget ended the confirmation, and the next run resumes it


def tune(
    options: Options,
    store: Store,
    trials: int | None,
    budget_s: float,
    context: int | None,
    progress: Progress | None,
    sites: Sites | None = None,
    is_daemon: bool = False,
) -> TuneResult:
    """Search, confirm and store the winner, within `budget_s` if one trial and one round of the finalists fit in that.

    The search tries `trials` new configs, or if that is None, stops when no gain is likely. `options` come from
    `options_to_tune`. If they set `layers`, the trials run on that smaller model and are stored under its key, but the
    winner is stored for the whole model. By default the trials run on this host.

    The daemon calls again only if it is interrupted. So with `is_daemon`, the trials stored since the last winner count
    as this run's, and the confirmation is finished even if it outlasts the budget.
    """
    budget, show = Budget(budget_s), progress or (lambda *_: None)
    options, whole, target = _targets(options, store, context)
    workload, placement = workload_for(target, context), target.placement
    target.source.check(placement.spec)
    store.check_writable()
    refuse_if_pinned(store, whole, workload.context)
    warn_of_illegal_pins(store, whole, workload.context)
    key, default = whole.key(workload.context), asdict(target.backend.default_config(placement))
    last_winner_at = next((dated.recorded_at for dated in store.all_tunings() if dated.record.key == key), None)
    search = SearchRun(target, workload.context, store, last_winner_at)
    file = ConfirmationFile(store, key)

    def in_use() -> Parameters:
        return asdict(Tunings(whole, store).choose(workload.context).config)

    work = work_for(options, target, workload, search.probes)
    with Pool((sites or ThisHost()).for_search(work, target), default) as pool:
        state = file.read()
        if state and (state.context, state.layers, state.finalists[:1]) == (
            workload.context,
            options.layers,
            [in_use()],
        ):
            log.info("Resuming the last run's confirmation, so this run tries no new configs.")
        else:
            search.run(pool, trials, budget, is_daemon, partial(show, "Searching"))
            finalists = search.finalists(in_use(), default)
            count = len(finalists) if is_daemon else budget.finalists(len(finalists), pool.trial_s / SEARCH_RUNS)
            state = Confirmation(finalists=finalists[:count], context=workload.context, layers=options.layers)
        race = pool.on_one_site(
            Race(state, file, lambda: is_daemon or budget.left_s > 0, search.record, partial(show, "Confirming"))
        )
    if options.layers and (build_for := gpu_builder(whole.backend, whole.placement)):
        build_for(race.winner.config).compile()

    tuning = Tuning(
        key=key,
        config=race.winner.config,
        context=workload.context,
        tokens_per_s=race.winner.tokens_per_s,
        default_tokens_per_s=next((it.tokens_per_s for it in race.timed if it.config == default), None),
        driver=race.site.devices[0].driver,
        model_name=target.source.name.encode(errors="replace").decode(),  # a path may hold bytes that aren't text
        devices=tuple(device.uuid for device in race.site.devices),
        layers=options.layers,
    )
    with store.transaction():
        refuse_if_pinned(store, whole, workload.context)
        store.add_tuning(tuning)
    if race.is_finished:
        file.remove()
    promoted, outcomes = tuning.config != state.finalists[0], dict(search.outcomes)
    return TuneResult(
        tuning, placement.addresses, placement.device.name, promoted, search.tried, outcomes, race.is_finished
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
    targets = [target := resolve_for_trials(options, context)]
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


def _targets(options: Options, store: Store, context: int | None) -> tuple[Options, Target, Target]:
    """Return the options with their backend and batch size settled, the whole model, and the model that trials run."""
    if options.max_batch > 1:
        options = replace(options, max_batch=resolve(options, check_memory=False).tuned_batch)
    unsettled = resolve_for_trials(replace(options, layers=None), context, check_memory=not options.layers)
    whole = Tunings(unsettled, store).target
    whole, options = replace(whole, candidates=(whole.backend,)), replace(options, backend=whole.backend.name)
    if not options.layers:
        return options, whole, whole
    require_stand_in(whole.placement.spec, options.layers)
    return options, whole, resolve_for_trials(options, context)
