"""A model's past winners on this hardware, and an operator's last word on which one is used."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime

from kogtune.db.bundle import shipped_tunings
from kogtune.db.lookup import pins
from kogtune.db.records import Dated, Key, Parameters, Tuning
from kogtune.db.store import Store
from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Target
from kogtune.engine.tuning.selection import Tunings


@dataclass(frozen=True)
class Entry:
    number: int  # among all backends', so it stays the same as entries are added or left out
    recorded_at: datetime
    tuning: Tuning
    in_use: bool


def history(target: Target, store: Store) -> list[Entry]:
    """Oldest first, for every context range and each backend that may serve."""
    tunings = Tunings(target, store)
    target, key = tunings.target, tunings.target.key(1)
    shipped = [Dated(tuning.measured_at, tuning) for tuning in shipped_tunings()]
    rows = [dated for dated in (*shipped, *reversed(store.all_tunings())) if _place(dated.record.key) == _place(key)]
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
    """To the entry with this number, or else the config before the one in use. It pins, or the daemon would undo it."""
    with store.transaction():
        entries, target = history(target, store), Tunings(target, store).target
        numbered = {entry.number: entry.tuning for entry in entries}
        if number is not None and number not in numbered:
            raise KogtuneError(f"there is no entry {number}; `kogtune history` lists them")
        tuning = numbered[number] if number else _previous(entries, _in_use(entries, target, context), target)
        if objection := BACKENDS[tuning.key.backend].objection(tuning.config, target.placement):
            raise KogtuneError(f"that config can't run here, as {objection}; choose another with --to")
        store.add_tuning(tuning := tuning.restated("rollback", pinned=True))
    return tuning


def pin(target: Target, store: Store, context: int) -> Tuning:
    with store.transaction():
        if not (tuning := _in_use(history(target, store), target, context)).pinned:
            store.add_tuning(tuning := tuning.restated("pin", pinned=True))
    return tuning


def release(target: Target, store: Store, context: int) -> Tuning:
    """Returns the newest pin. Any that it had replaced go with it."""
    with store.transaction():
        target = Tunings(target, store).target
        keys = {replace(target, backend=backend).key(context) for backend in target.candidates}
        held = [it for it in store.current_tunings(target.placement.spec.key) if any(pins([it], key) for key in keys)]
        if not held:
            raise KogtuneError(f"nothing is pinned for {_subject(target, context)}")
        for tuning in reversed(held):
            store.add_tuning(tuning.restated("release"))
    return held[0].restated("release")


def _in_use(entries: list[Entry], target: Target, context: int) -> Tuning:
    wanted = target.key(context).context_range
    for entry in entries:
        if entry.in_use and entry.tuning.key.context_range == wanted:
            return entry.tuning
    raise KogtuneError(f"no tuning is in use for {_subject(target, context)}; `kogtune tune` makes one")


def _previous(entries: list[Entry], current: Tuning, target: Target) -> Tuning:
    """Counted from where the current one first won, so that each rollback goes further back."""
    earlier = []
    for tuning in (it.tuning for it in entries if it.tuning.key.but_for_kernel() == current.key.but_for_kernel()):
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
    """As it runs: parameters that are newer than the tuning take their defaults."""
    with suppress(TypeError):  # one has been retired
        return asdict(BACKENDS[tuning.key.backend].config_type(**tuning.config))
    return tuning.config


def _place(key: Key) -> tuple[str, ...]:
    return key.model, key.hardware, key.lanes, key.dtype


def _subject(target: Target, context: int) -> str:
    return f"{target.source.name} on this hardware in the context range {target.key(context).context_range}"
