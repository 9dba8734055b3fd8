"""Carries probes and tunings between hosts. What arrives is checked whole before any of it is kept."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kogtune.db import bundle
from kogtune.db.bundle import Bundle
from kogtune.db.lookup import pins
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.probing import Probe
from kogtune.vetting import faults

_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Imported:
    probes: int
    tunings: int
    left_out: dict[str, int]  # how many rows, by reason


def export_to(path: Path, store: Store) -> Bundle:
    """The current winners, and the latest probe of each hardware and driver."""
    content = Bundle([it for it in store.current_probes() if Probe.from_json(it.result)], store.current_tunings())
    if not content.probes and not content.tunings:
        raise KogtuneError(f"the store {store.path} has nothing to export; run `kogtune tune` first")
    if os.path.exists(path) and (not path.is_file() or path.samefile(store.path)):
        raise KogtuneError(f"{path} is the store itself, or not a plain file; name another")
    bundle.write(Path(os.path.realpath(path)), content)
    return content


def import_from(path: Path, store: Store) -> Imported:
    offered = bundle.read(path)
    if fault := next(faults(offered), None):
        raise KogtuneError(f"can't import {path}: {fault}; export it again")
    taken, left_out = _sift(offered, store)
    if taken.probes or taken.tunings:  # or the file stays as it is, to the byte
        with store.transaction():
            taken, left_out = _sift(offered, store)
            for probe in taken.probes:
                store.import_probe(probe)
            for tuning in taken.tunings:
                store.add_tuning(tuning)
    return Imported(len(taken.probes), len(taken.tunings), dict(left_out))


def _sift(offered: Bundle, store: Store) -> tuple[Bundle, Counter[str]]:
    probed = {(probe.hardware, probe.driver) for probe in store.current_probes()}
    probes = [probe for probe in offered.probes if (probe.hardware, probe.driver) not in probed]
    left_out = Counter({"this hardware and driver have a probe": len(offered.probes) - len(probes)})
    current = {tuning.key: tuning for tuning in store.current_tunings()}
    pinned = [tuning for tuning in current.values() if tuning.pinned]
    seen = {(dated.record.key, dated.record.measured_at) for dated in store.all_tunings()}
    tunings = []
    for tuning in reversed(offered.tunings):  # oldest first, as they were stored
        if (tuning.key, tuning.measured_at) in seen:
            left_out["the store has it already"] += 1
        elif pins(pinned, tuning.key):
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
