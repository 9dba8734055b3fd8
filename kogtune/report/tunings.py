"""Each tuning's history, its gain, and the parameters that mattered."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from kogtune.db.records import Dated, Key, Parameters, Trial, Tuning
from kogtune.db.store import Store
from kogtune.report.table import NO_FIGURE, Table, date
from kogtune.tuner.comparisons import comparisons


@dataclass(frozen=True)
class Effect:
    """How much faster a parameter's best value is than its worst, among trials that differ in nothing else."""

    parameter: str
    gain: float  # the median over such sets of trials
    comparisons: int


@dataclass(frozen=True)
class Story:
    winners: Sequence[Dated[Tuning]]  # newest first
    trials: Sequence[Trial]  # at the newest winner's context, oldest first

    @property
    def tuning(self) -> Tuning:
        return self.winners[0].record

    def parameter_table(self) -> Table:
        config, known = self.tuning.config, {effect.parameter: effect for effect in effects(self.trials)}
        rows = [(name, str(config.get(name)), f"{it.gain:.1%}", str(it.comparisons)) for name, it in known.items()]
        rows += [(name, str(value), NO_FIGURE, "0") for name, value in config.items() if name not in known]
        note = "An effect is the best value's gain over the worst, among trials that differ in nothing else."
        return Table("The parameters that mattered", ("Parameter", "Winner", "Effect", "Comparisons"), rows, [note], 2)

    def history_table(self) -> Table:
        configs = [dated.record.config for dated in self.winners]
        rows = [
            (date(dated.recorded_at), difference(dated.record.config, before), *_speeds(dated.record))
            for dated, before in zip(self.winners, [*configs[1:], None], strict=True)
        ]
        return Table("Winners", ("Stored", "Config", "Context", "Tokens/s", "Default", "Gain"), rows, labels=2)


def stories(store: Store) -> Iterator[Story]:
    """One for each key, the most recently tuned first."""
    by_key: dict[Key, list[Dated[Tuning]]] = defaultdict(list)
    for dated in store.all_tunings():
        by_key[dated.record.key].append(dated)
    for key, winners in by_key.items():
        yield Story(winners, [trial for trial in store.trials(key) if trial.context == winners[0].record.context])


def gain(tuning: Tuning) -> str:
    return f"{tuning.tokens_per_s / tuning.default_tokens_per_s - 1:+.1%}" if tuning.default_tokens_per_s else NO_FIGURE


def speed(tuning: Tuning) -> str:
    return f"{tuning.tokens_per_s:,.1f}" + (f" on {tuning.layers} layers" if tuning.layers else "")


def effects(trials: Sequence[Trial]) -> list[Effect]:
    """Largest first. The search steps along one axis at a time, so most parameters have such trials."""
    gains = defaultdict(list)
    for name, speeds in comparisons(trials):
        gains[name].append(max(speeds.values()) / min(speeds.values()) - 1)
    return sorted((Effect(name, median(found), len(found)) for name, found in gains.items()), key=lambda it: -it.gain)


def _speeds(tuning: Tuning) -> tuple[str, ...]:
    default = f"{tuning.default_tokens_per_s:,.1f}" if tuning.default_tokens_per_s else "failed"
    return f"{tuning.context:,}", speed(tuning), default, gain(tuning)


def difference(config: Parameters, before: Parameters | None) -> str:
    if before is None:
        return "the first"
    return " ".join(f"{name}={value}" for name, value in config.items() if before.get(name) != value) or "unchanged"
