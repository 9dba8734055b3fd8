"""Summarise each tuning: its history, its gain over the default config, and the effect of each parameter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from kogtune.db.records import Dated, Key, Origin, Parameters, Trial, Tuning
from kogtune.db.store import Store
from kogtune.report.cards import card_names, describe_hardware
from kogtune.report.comparisons import comparisons
from kogtune.report.table import NO_FIGURE, Table, date

_SOURCES: dict[Origin, str] = {"tuned": "tuned here", "import": "imported", "shipped": "shipped with kogtune"}
_EVENTS: dict[Origin, str] = _SOURCES | {"rollback": "rolled back", "pin": "pinned", "release": "pin released"}


@dataclass(frozen=True)
class Effect:
    """How much faster a parameter's best value is than its worst, among trials that differ in nothing else."""

    parameter: str
    gain: float  # the median over such sets of trials
    comparisons: int


@dataclass(frozen=True)
class TuningSummary:
    """Everything that the store holds under one key."""

    entries: Sequence[Dated[Tuning]]  # newest first
    trials: Sequence[Trial]  # at the newest winner's context, oldest first
    card: str

    @property
    def tuning(self) -> Tuning:
        return self.entries[0].record

    @property
    def source(self) -> Origin:
        """Return where the winner was measured. A pin or rollback repeats an earlier entry, or else a shipped one."""
        same = (it.record for it in self.entries if it.record.measured_at == self.tuning.measured_at)
        return next((it.origin for it in same if it.origin in _SOURCES), "shipped")

    @property
    def origin(self) -> str:
        return _SOURCES[self.source] + ", pinned" * self.tuning.pinned

    def parameter_table(self) -> Table:
        if not self.trials:
            rows = [(name, str(value)) for name, value in self.tuning.config.items()]
            note = "The search ran on another host, so this store has none of its trials."
            return Table("Config", ("Parameter", "Winner"), rows, [note] * (self.source != "tuned"), labels=2)
        config, known = self.tuning.config, {effect.parameter: effect for effect in effects(self.trials)}
        ranked = [(name, str(config.get(name)), f"{it.gain:.1%}", str(it.comparisons)) for name, it in known.items()]
        ranked += [(name, str(value), NO_FIGURE, "0") for name, value in config.items() if name not in known]
        note = "Effect: how much faster the best value was than the worst, among trials that differ in nothing else."
        return Table(
            "The effect of each parameter", ("Parameter", "Winner", "Effect", "Comparisons"), ranked, [note], 2
        )

    def history_table(self) -> Table:
        rows: list[tuple[str, ...]] = []
        before = None
        for dated in reversed(self.entries):
            tuning = dated.record
            figures = ("",) * 5 if tuning.origin in ("pin", "release") else _figures(tuning, before)
            rows.insert(0, (date(dated.recorded_at), _EVENTS[tuning.origin], *figures))
            before = tuning.config
        columns = "Stored", "Event", "Config", "Context", "Tokens/s", "Default's tokens/s", "Gain"
        return Table("History", columns, rows, labels=3)


def summaries(store: Store) -> Iterator[TuningSummary]:
    """Yield a summary for each key, the most recently stored first."""
    by_key: dict[Key, list[Dated[Tuning]]] = defaultdict(list)
    for dated in store.all_tunings():
        by_key[dated.record.key].append(dated)
    trials, names = store.all_trials(), card_names(store)
    for key, entries in by_key.items():
        searched = [trial for trial in trials.get(key, ()) if trial.context == entries[0].record.context]
        yield TuningSummary(entries, searched, names.get(key.hardware) or describe_hardware(key))


def gain(tuning: Tuning) -> str:
    return f"{tuning.tokens_per_s / tuning.default_tokens_per_s - 1:+.1%}" if tuning.default_tokens_per_s else NO_FIGURE


def speed(tuning: Tuning) -> str:
    return f"{tuning.tokens_per_s:,.1f}" + (f" on {tuning.layers} layers" if tuning.layers else "")


def effects(trials: Sequence[Trial]) -> list[Effect]:
    """Return the effects, largest first. The search changes one parameter at a time, so most parameters have one."""
    gains = defaultdict(list)
    for name, speeds in comparisons(trials):
        gains[name].append(max(speeds.values()) / min(speeds.values()) - 1)
    return sorted((Effect(name, median(found), len(found)) for name, found in gains.items()), key=lambda it: -it.gain)


def _figures(tuning: Tuning, before: Parameters | None) -> tuple[str, ...]:
    default = f"{tuning.default_tokens_per_s:,.1f}" if tuning.default_tokens_per_s else "failed"
    return difference(tuning.config, before), f"{tuning.context:,}", speed(tuning), default, gain(tuning)


def difference(config: Parameters, before: Parameters | None) -> str:
    """Describe the parameters in which `config` differs from the one before it."""
    if before is None:
        return "first entry"
    return " ".join(f"{name}={value}" for name, value in config.items() if before.get(name) != value) or "unchanged"
