"""Carries probes and tunings between hosts. What arrives is checked whole before any of it is kept."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from kogtune.db import bundle
from kogtune.db.bundle import Bundle
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.fleet.vetting import CONTROL_CHARACTER, faults, probe_faults, tuning_faults
from kogtune.outputs import write_output

log = logging.getLogger("kogtune")

PROBED_ALREADY = "this hardware and driver have a probe"
_LEAST_GAIN = 0.01

Row = TypeVar("Row")


@dataclass(frozen=True)
class Imported:
    probes: int
    tunings: int
    left_out: dict[str, int]  # how many rows, by reason


def export_to(path: Path, store: Store) -> Bundle:
    """The current winners, and the latest probe of each hardware and driver. It writes only what an import takes."""
    probes = _importable("probe", store.current_probes(), probe_faults)
    tunings = _importable("tuning", map(_with_plain_name, store.current_tunings()), tuning_faults)
    if not probes and not tunings:
        raise KogtuneError(f"the store {store.path} has nothing to export; run `kogtune tune` first")
    if (excess := len(probes) + len(tunings) - bundle.MAX_ROWS) > 0:
        log.warning("Leaving out the %d oldest tunings, as an export holds %d rows.", excess, bundle.MAX_ROWS)
        tunings = tunings[:-excess]
    write_output(path, bundle.pack(content := Bundle(probes, tunings)))
    return content


def import_from(path: Path, store: Store) -> Imported:
    offered = bundle.read(path)
    if fault := next(faults(offered), None):
        raise KogtuneError(f"can't import {path}: {fault}; export it again")
    stamp, (taken, left_out) = store.stamp(), _sift(offered, store)
    if taken.probes or taken.tunings:  # or the file stays as it is, to the byte
        with store.transaction():
            if store.stamp() != stamp:  # another process wrote before this one had the lock
                taken, left_out = _sift(offered, store)
            store.import_rows(taken.probes, taken.tunings)
    return Imported(len(taken.probes), len(taken.tunings), dict(left_out))


def _with_plain_name(tuning: Tuning) -> Tuning:
    name = tuning.model_name
    return replace(tuning, model_name=name and CONTROL_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", name))


def _importable(kind: str, rows: Iterable[Row], faults_of: Callable[[Row], Iterator[str]]) -> list[Row]:
    """One bad row, such as one dated by a wrong clock, would have the whole file refused."""
    checked = [(row, next(faults_of(row), None)) for row in rows]
    if found := [fault for _, fault in checked if fault]:
        log.warning("Leaving out %d of the %ss, which an import would refuse: one has %s.", len(found), kind, found[0])
    return [row for row, fault in checked if not fault]


def _sift(offered: Bundle, store: Store) -> tuple[Bundle, Counter[str]]:
    probed = {(probe.hardware, probe.driver) for probe in store.current_probes()}
    probes = [probe for probe in offered.probes if (probe.hardware, probe.driver) not in probed]
    left_out = Counter({PROBED_ALREADY: len(offered.probes) - len(probes)})
    stored = [dated.record for dated in reversed(store.all_tunings())]
    current, seen = {it.key: it for it in stored}, {(it.key, it.measured_at) for it in stored}
    pinned = {key.but_for_kernel() for key, tuning in current.items() if tuning.pinned}
    tunings = []
    for tuning in reversed(offered.tunings):  # oldest first, as they were stored
        if (tuning.key, tuning.measured_at) in seen:
            left_out["the store has it already"] += 1
        elif tuning.key.but_for_kernel() in pinned:
            left_out["a config is pinned"] += 1
        elif tuning.key in current and (reason := _why_keep(current[tuning.key], tuning)):
            left_out[reason] += 1
        else:
            tunings.append(tuning)
    return Bundle(probes, tunings), +left_out


def _why_keep(ours: Tuning, theirs: Tuning) -> str | None:
    is_same_card = ours.devices == theirs.devices and "cpu" not in ours.devices  # CPUs have no UUID
    is_successor = theirs.measured_at > ours.measured_at and (ours.config == theirs.config or is_same_card)
    if (ours.origin == "import" and is_successor) or (ours.layers and not theirs.layers):
        return None
    if ours.config == theirs.config:
        return "the same config is in use"
    if not ours.is_timed_like(theirs):
        return "the winner here was timed at another context or depth"
    ratios = [theirs.tokens_per_s / ours.tokens_per_s]
    if ours.default_tokens_per_s and theirs.default_tokens_per_s:  # a faster card flatters a worse config
        ratios.append(ratios[0] * ours.default_tokens_per_s / theirs.default_tokens_per_s)
    return None if min(ratios) > 1 + _LEAST_GAIN else "the winner here is as fast or faster"
