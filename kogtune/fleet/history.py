"""List a model's past tunings on this hardware, and let an operator pin one or roll back to one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime

from kogtune.db.bundle import shipped_tunings
from kogtune.db.lookup import pins, tune_command
from kogtune.db.records import Dated, Key, Parameters, Tuning, utc_now
from kogtune.db.store import Store
from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Target
from kogtune.engine.tuning.selection import Tunings
from kogtune.fleet.shared_folder import FleetPin, SharedFolder
from kogtune.fleet.vetting import tuning_faults, with_printable_name


@dataclass(frozen=True)
class Entry:
    """One row of `kogtune history`."""

    number: int  # counted over every backend's entries, so that `--backend` doesn't renumber them
    recorded_at: datetime
    tuning: Tuning
    in_use: bool


def history(target: Target, store: Store) -> list[Entry]:
    """Return the entries, oldest first, for the target's batch size, every context range and every allowed backend."""
    tunings = Tunings(target, store)
    target, key = tunings.target, tunings.target.key(1)
    shipped = [Dated(tuning.measured_at, tuning) for tuning in shipped_tunings()]
    rows = [dated for dated in (*shipped, *reversed(store.all_tunings())) if _scope(dated.record.key) == _scope(key)]
    latest = {dated.record.key: number for number, dated in enumerate(rows, 1)}
    backends = {backend.name for backend in target.candidates}
    entries = []
    for number, dated in enumerate(rows, 1):
        tuning = dated.record
        if tuning.key.backend in backends:
            in_use = latest[tuning.key] == number and tunings.choose(tuning.context).tuning == tuning
            entries.append(Entry(number, dated.recorded_at, tuning, in_use))
    return entries


def roll_back(target: Target, store: Store, context: int, number: int | None) -> Tuning:
    """Go back to entry `number`, or else to the config before the one in use.

    The result is pinned, or the daemon's next search would undo the rollback.
    """
    with store.transaction():
        entries, target = history(target, store), Tunings(target, store).target
        numbered = {entry.number: entry.tuning for entry in entries}
        if number is not None and number not in numbered:
            raise KogtuneError(f"there is no entry {number}; `kogtune history` lists them")
        tuning = numbered[number] if number else _previous(entries, _in_use(entries, target, context), target)
        if objection := BACKENDS[tuning.key.backend].objection(tuning.config, target.placement):
            raise KogtuneError(f"that config can't run here, as {objection}; choose another with --to")
        store.add_tuning(tuning := tuning.with_origin("rollback", pinned=True))
    return tuning


def pin(target: Target, store: Store, context: int) -> Tuning:
    """Pin the tuning in use at this context, and return it."""
    with store.transaction():
        if not (tuning := _in_use(history(target, store), target, context)).pinned:
            store.add_tuning(tuning := tuning.with_origin("pin", pinned=True))
    return tuning


def release(target: Target, store: Store, context: int) -> Tuning:
    """Release every pin for this context, older kernel versions' included, and return the newest."""
    with store.transaction():
        target = Tunings(target, store).target
        keys = {replace(target, backend=backend).key(context) for backend in target.candidates}
        held = [it for it in store.current_tunings(target.placement.spec.key) if any(pins([it], key) for key in keys)]
        if not held:
            raise KogtuneError(f"nothing is pinned for {_subject(target, context)}")
        for tuning in reversed(held):
            store.add_tuning(tuning.with_origin("release"))
    return held[0].with_origin("release")


def for_fleet(decide: Callable[[], Tuning], store: Store, share: str | None) -> Tuning:
    """Make a pin, rollback or release, and publish it if a shared folder is named. Both happen, or neither."""
    if share is None:
        return decide()
    folder = SharedFolder(share)
    with store.transaction():
        tuning = decide()
        named = with_printable_name(tuning)
        if fault := next(tuning_faults(named), None):
            raise KogtuneError(f"other hosts would refuse this tuning, as it has {fault}")
        folder.write(FleetPin(tuning=named, written_at=utc_now()))
    return tuning


def _in_use(entries: list[Entry], target: Target, context: int) -> Tuning:
    wanted = target.key(context).context_range
    for entry in entries:
        if entry.in_use and entry.tuning.key.context_range == wanted:
            return entry.tuning
    command = tune_command(target.key(context), target.options.quantize)
    raise KogtuneError(f"no tuning is in use for {_subject(target, context)}; `{command}` makes one")


def _previous(entries: list[Entry], current: Tuning, target: Target) -> Tuning:
    """Return the last different config before `current` was measured, or else the default config.

    A rollback keeps its measurement's date, so each further rollback goes further back.
    """
    earlier = []
    for tuning in (it.tuning for it in entries if it.tuning.key.without_kernel() == current.key.without_kernel()):
        if tuning.measured_at == current.measured_at:
            break
        if _whole_config(tuning) != _whole_config(current):
            earlier.append(tuning)
    if earlier:
        return earlier[-1]
    default = asdict(target.backend.default_config(target.placement))
    if default == _whole_config(current) or not current.default_tokens_per_s:
        raise KogtuneError("no other config came before the one in use; choose an entry with --to")
    return replace(current, config=default, tokens_per_s=current.default_tokens_per_s)


def _whole_config(tuning: Tuning) -> Parameters:
    """Return the config as it would run: parameters added since the tuning take their defaults."""
    with suppress(TypeError):  # the config has a parameter that no longer exists
        return asdict(BACKENDS[tuning.key.backend].config_type(**tuning.config))
    return tuning.config


def _scope(key: Key) -> tuple[object, ...]:
    """Return the parts of a key that all the entries of one history share."""
    return key.model, key.hardware, key.lanes, key.dtype, key.max_batch


def _subject(target: Target, context: int) -> str:
    return f"{target.source.name} on this hardware in {target.key(context).scope}"
