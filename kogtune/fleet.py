"""Carries probes and tunings between hosts. What arrives is checked whole before any of it is kept."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from pathlib import Path

from kogtune.db import bundle
from kogtune.db.bundle import Bundle
from kogtune.db.lookup import pins
from kogtune.db.records import Parameters, StoredProbe, Tuning, context_range, utc_now
from kogtune.db.store import Store
from kogtune.engine.backends import BACKENDS
from kogtune.engine.errors import KogtuneError
from kogtune.engine.spec import DTYPE_BYTES
from kogtune.kernels.hopper import config as hopper
from kogtune.kernels.portable import config as portable
from kogtune.probing import Probe

_LEAST_GAIN = 0.01
_MAX_TOKENS_PER_S = 1e6
_MAX_TEXT = 8192
_CLOCK_SKEW = timedelta(days=1)
_CHOICES: dict[str, Mapping[str, Sequence[object]]] = {
    "hopper": hopper.CHOICES,
    "portable": portable.CHOICES,
    "torch": {"compute_dtype": tuple(DTYPE_BYTES)},
}
_COUNTS = range(1, 1 << 16)  # of programs or threads, whose own range depends on the device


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
    if fault := next(_faults(offered), None):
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
    if ours.config == theirs.config:  # a fleet's source confirms its winner from time to time, for all
        renews = ours.origin == "import" and theirs.measured_at > ours.measured_at
        return None if renews else "the same config is in use"
    if not ours.is_timed_like(theirs):
        return "the winner here was timed at another context or depth"
    ratios = [theirs.tokens_per_s / ours.tokens_per_s]
    if ours.default_tokens_per_s and theirs.default_tokens_per_s:  # a faster card flatters a worse config
        ratios.append(ratios[0] * ours.default_tokens_per_s / theirs.default_tokens_per_s)
    return None if min(ratios) > 1 + _LEAST_GAIN else "the winner here is as fast or faster"


def _faults(offered: Bundle) -> Iterator[str]:
    for number, probe in enumerate(offered.probes, 1):
        yield from (f"probe {number} has {fault}" for fault in _probe_faults(probe))
    for number, tuning in enumerate(offered.tunings, 1):
        yield from (f"tuning {number} has {fault}" for fault in _tuning_faults(tuning))
    kinds = [(it.hardware, it.driver) for it in offered.probes] + [it.key for it in offered.tunings]
    if len(set(kinds)) < len(kinds):
        yield "two of its rows have one key"


def _probe_faults(probe: StoredProbe) -> Iterator[str]:
    read = Probe.from_json(probe.result)
    if read is None or not _is_finite(probe.result):
        yield "a result that `kogtune probe` didn't write"
    elif (read.device.hardware.key, read.device.driver) != (probe.hardware, probe.driver):
        yield "the result of another hardware or driver"
    yield from _date_faults(probe.recorded_at)


def _tuning_faults(tuning: Tuning) -> Iterator[str]:
    """The first is the one to report, as each check relies on those before it."""
    key, config = tuning.key, tuning.config
    texts = asdict(key) | {"driver": tuning.driver or "", "model_name": tuning.model_name or ""}
    for name, text in (*texts.items(), *(("devices", uuid) for uuid in tuning.devices)):
        if text is None or len(text) > _MAX_TEXT or not text.isprintable():
            yield f"a {name} that is missing, unprintable or over {_MAX_TEXT:,} characters"
    for name, known in {"backend": tuple(BACKENDS), "dtype": tuple(DTYPE_BYTES)}.items():
        if texts[name] not in known:
            yield f"the {name} {texts[name]!r:.40}, not one of {', '.join(known)}"
    if (tuning.context or 0) < 1 or context_range(tuning.context) != key.context_range:
        yield f"a context of {tuning.context}, which is not in the range {key.context_range!r:.40}"
    if tuning.layers is not None and tuning.layers < 1:
        yield f"{tuning.layers} layers"
    for speed in (tuning.tokens_per_s, 1 if tuning.default_tokens_per_s is None else tuning.default_tokens_per_s):
        if speed is None or not 0 < speed <= _MAX_TOKENS_PER_S:
            yield f"a speed of {speed} tokens/s"
    if not isinstance(config, dict) or not all(isinstance(value, int | str) for value in config.values()):
        yield "a config that is not an object of whole numbers, text and flags"
    # Another version may have other parameters. Lookup checks every config against the card before it is used.
    if key.kernel == BACKENDS[key.backend].version():
        yield from _config_faults(config, key.backend)
    yield from _date_faults(tuning.measured_at)


def _config_faults(config: Parameters, backend: str) -> Iterator[str]:
    try:
        BACKENDS[backend].config_type(**config)
    except TypeError:
        yield f"a config whose parameters are not the {backend} backend's"
    for name, value in config.items():
        legal = _CHOICES[backend].get(name, _COUNTS)
        if type(value) is not type(legal[0]) or value not in legal:
            yield f"a config whose {name} is {value!r:.40}"


def _date_faults(at: datetime | None) -> Iterator[str]:
    """One in the future would never grow old."""
    if not isinstance(at, datetime) or at > utc_now() + _CLOCK_SKEW:
        yield f"the date {at}, which is not in the past"


def _is_finite(result: object) -> bool:
    try:
        json.dumps(result, allow_nan=False)
    except ValueError:
        return False
    return True
