"""Whether imported rows are what `kogtune export` would write."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta

from kogtune.db.bundle import Bundle
from kogtune.db.records import Parameters, StoredProbe, Tuning, context_range, utc_now
from kogtune.engine.backends import BACKENDS
from kogtune.engine.families import read_spec
from kogtune.engine.placement import Placement
from kogtune.engine.shapes import SHAPES
from kogtune.engine.spec import DTYPE_BYTES
from kogtune.kernels.hopper import config as hopper
from kogtune.kernels.portable import config as portable
from kogtune.probing import Probe
from kogtune.tuner.space import SPACES

_MAX_TOKENS_PER_S = 1e6
_MAX_TEXT = 8192
_CLOCK_SKEW = timedelta(days=1)
_CHOICES: dict[str, Mapping[str, Sequence[object]]] = {
    "hopper": hopper.CHOICES,
    "portable": portable.CHOICES,
    "torch": {"compute_dtype": tuple(DTYPE_BYTES)},
}
_COUNTS = range(1, 1 << 16)  # of programs or threads, whose own range depends on the device
_DIVISORS = "read_gb_per_s", "stream_gb_per_s", "latency_us", "median", "curve", "units"


def faults(offered: Bundle) -> Iterator[str]:
    for number, probe in enumerate(offered.probes, 1):
        yield from (f"probe {number} has {fault}" for fault in _probe_faults(probe))
    for number, tuning in enumerate(offered.tunings, 1):
        yield from (f"tuning {number} has {fault}" for fault in _tuning_faults(tuning))
    kinds = [(it.hardware, it.driver) for it in offered.probes] + [it.key for it in offered.tunings]
    if len(set(kinds)) < len(kinds):
        yield "two of its rows have one key"


def _probe_faults(probe: StoredProbe) -> Iterator[str]:
    read = Probe.from_json(probe.result)
    if read is None:
        yield "a result that `kogtune probe` didn't write"
    elif not _has_sound_numbers(read.to_json()) or not _can_guide_a_search(read):
        yield "a result that no device could give"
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


def _has_sound_numbers(value: object, name: str = "") -> bool:
    if isinstance(value, dict):
        return all(_has_sound_numbers(inner, key) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return all(_has_sound_numbers(inner, name) for inner in value)
    return not isinstance(value, int | float) or (1e-3 if name in _DIVISORS else 0) <= value < 1e15


def _can_guide_a_search(probe: Probe) -> bool:
    """Found by trying, so that it holds for whatever a search comes to read."""
    placement = Placement(read_spec(SHAPES["llama-3.2-1b"]), (probe.device,), 160, sys.maxsize)
    try:
        for name, backend in BACKENDS.items():
            if not backend.unsupported(placement):
                SPACES[name](placement, probe.found, placement.max_context)
    except (ArithmeticError, LookupError, ValueError):
        return False
    return True
