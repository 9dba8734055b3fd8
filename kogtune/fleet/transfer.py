"""Export and import probes and tunings. An import checks the whole file before it stores any row."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kogtune.db import bundle
from kogtune.db.bundle import Bundle
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.fleet.vetting import faults, probe_faults, tuning_faults, with_printable_name
from kogtune.outputs import write_output

log = logging.getLogger("kogtune")

_LEAST_GAIN = 0.01  # an imported config must be this much faster to replace a different one

# Why an import skips a row. These strings are keys in the output of `import --json`, so they must not change.
_HAS_PROBE = "this hardware and driver have a probe"
_HAS_TUNING = "the store has it already"
_PINNED = "a config is pinned"
_SAME_CONFIG = "the same config is in use"
_NOT_COMPARABLE = "the winner here was timed at another context or depth"
_NOT_FASTER = "the winner here is as fast or faster"
_EXPLANATIONS = {
    _HAS_PROBE: "the store already has a probe of the same hardware and driver",
    _HAS_TUNING: "the store already has the same measurement",
    _PINNED: "a pinned config takes priority",
    _SAME_CONFIG: "the same config is already in use",
    _NOT_COMPARABLE: "the stored tuning was timed at another context or number of layers, so speeds can't be compared",
    _NOT_FASTER: f"the imported config is not over {_LEAST_GAIN:.0%} faster than the stored one",
}

Row = TypeVar("Row")


@dataclass(frozen=True)
class Imported:
    """How many probes and tunings an import stored, and how many rows it skipped."""

    probes: int
    tunings: int
    left_out: dict[str, int]  # the number of rows skipped for each reason

    def sentences(self) -> Iterator[str]:
        """Yield the lines that `kogtune import` prints."""
        yield f"Imported {_counted(self.probes, 'probe')} and {_counted(self.tunings, 'tuning')}."
        for reason, count in self.left_out.items():
            yield f"Skipped {_counted(count, 'probe' if reason == _HAS_PROBE else 'tuning')}: {_EXPLANATIONS[reason]}."


def export_to(path: Path, store: Store) -> Bundle:
    """Write the current tunings and the latest probe of each hardware and driver, less any that an import refuses."""
    probes = _importable("probe", store.current_probes(), probe_faults)
    tunings = _importable("tuning", map(with_printable_name, store.current_tunings()), tuning_faults)
    if not probes and not tunings:
        raise KogtuneError(f"the store {store.path} has nothing to export; run `kogtune tune` first")
    if (excess := len(probes) + len(tunings) - bundle.MAX_ROWS) > 0:
        log.warning("Skipped the %d oldest tunings: an export holds at most %d rows.", excess, bundle.MAX_ROWS)
        tunings = tunings[:-excess]
    write_output(path, bundle.pack(content := Bundle(probes, tunings)))
    return content


def import_from(path: Path, store: Store) -> Imported:
    """Store the rows of an export that are new, or better than the stored ones."""
    offered = bundle.read(path)
    if fault := next(faults(offered), None):
        raise KogtuneError(f"can't import {path}: {fault}; export it again")
    stamp = store.stamp()
    taken, left_out = _select_rows(offered, store)
    if taken.probes or taken.tunings:  # otherwise the store's file is not touched
        with store.transaction():
            if store.stamp() != stamp:  # another process wrote before this one had the lock
                taken, left_out = _select_rows(offered, store)
            store.import_rows(taken.probes, taken.tunings)
    return Imported(len(taken.probes), len(taken.tunings), dict(left_out))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _importable(kind: str, rows: Iterable[Row], faults_of: Callable[[Row], Iterator[str]]) -> list[Row]:
    """Return the rows that an import accepts. One bad row, say with a future date, would get the file refused."""
    checked = [(row, next(faults_of(row), None)) for row in rows]
    if found := [fault for _, fault in checked if fault]:
        log.warning("Skipped %s that an import would refuse: the first has %s.", _counted(len(found), kind), found[0])
    return [row for row, fault in checked if not fault]


def _select_rows(offered: Bundle, store: Store) -> tuple[Bundle, Counter[str]]:
    """Return the rows to store, and the number skipped for each reason."""
    probed = {(probe.hardware, probe.driver) for probe in store.current_probes()}
    probes = [probe for probe in offered.probes if (probe.hardware, probe.driver) not in probed]
    left_out = Counter({_HAS_PROBE: len(offered.probes) - len(probes)})
    stored = [dated.record for dated in reversed(store.all_tunings())]
    current, seen = {it.key: it for it in stored}, {(it.key, it.measured_at) for it in stored}
    pinned = {key.without_kernel() for key, tuning in current.items() if tuning.pinned}
    tunings = []
    for tuning in reversed(offered.tunings):  # oldest first, as they were stored
        if (tuning.key, tuning.measured_at) in seen:
            left_out[_HAS_TUNING] += 1
        elif tuning.key.without_kernel() in pinned:
            left_out[_PINNED] += 1
        elif tuning.key in current and (reason := _why_keep(current[tuning.key], tuning)):
            left_out[reason] += 1
        else:
            tunings.append(tuning)
    return Bundle(probes, tunings), +left_out


def _why_keep(ours: Tuning, theirs: Tuning) -> str | None:
    """Return the reason to keep the stored tuning, or None if the imported one should replace it."""
    is_same_card = ours.devices == theirs.devices and "cpu" not in ours.devices  # CPUs have no UUID
    is_successor = theirs.measured_at > ours.measured_at and (ours.config == theirs.config or is_same_card)
    if (ours.origin == "import" and is_successor) or (ours.layers and not theirs.layers):
        return None
    if ours.config == theirs.config:
        return _SAME_CONFIG
    if not ours.is_timed_like(theirs):
        return _NOT_COMPARABLE
    ratios = [theirs.tokens_per_s / ours.tokens_per_s]
    if ours.default_tokens_per_s and theirs.default_tokens_per_s:  # a faster card can make a worse config look better
        ratios.append(ratios[0] * ours.default_tokens_per_s / theirs.default_tokens_per_s)
    return None if min(ratios) > 1 + _LEAST_GAIN else _NOT_FASTER
