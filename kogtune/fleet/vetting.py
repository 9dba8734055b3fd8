"""Check that imported rows are what `kogtune export` would write. Only the check of a probe imports torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from kogtune.db.bundle import Bundle
from kogtune.db.records import ANY_CONTEXT, Parameters, StoredProbe, Tuning, context_range, utc_now
from kogtune.engine.backends.torch_config import TorchConfig, source_digest
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.kernels.hopper import config as hopper
from kogtune.kernels.paging import MAX_BATCH
from kogtune.kernels.portable import config as portable
from kogtune.kernels.version import kernel_digest

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # a folder's name may have a tab or a newline
_MAX_TOKENS_PER_S = 1e6
_MAX_TEXT = 1 << 15
_CLOCK_SKEW = timedelta(days=1)
_CONFIGS: dict[str, tuple[type, Mapping[str, Sequence[object]]]] = {
    "hopper": (hopper.HopperConfig, hopper.CHOICES),
    "portable": (portable.PortableConfig, portable.CHOICES),
    "torch": (TorchConfig, {"compute_dtype": tuple(DTYPE_BYTES)}),
}
_COUNTS = range(1, 1 << 16)  # for counts of CTAs or threads, whose real limit depends on the device


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey, and the bytes of a path that aren't text."""
    return _CONTROL_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text.encode(errors="replace").decode())


def with_printable_name(tuning: Tuning) -> Tuning:
    """Return the tuning with a model name that other hosts accept."""
    return replace(tuning, model_name=tuning.model_name and printable(tuning.model_name))


def faults(offered: Bundle) -> Iterator[str]:
    """Yield what is wrong with an export. Take only the first, as each check relies on the earlier ones."""
    for number, probe in enumerate(offered.probes, 1):
        yield from (f"probe {number} has {fault}" for fault in probe_faults(probe))
    for number, tuning in enumerate(offered.tunings, 1):
        yield from (f"tuning {number} has {fault}" for fault in tuning_faults(tuning))
    kinds = [(it.hardware, it.driver) for it in offered.probes] + [it.key for it in offered.tunings]
    if len(set(kinds)) < len(kinds):
        yield "two of its rows have the same key"


def probe_faults(probe: StoredProbe) -> Iterator[str]:
    """Yield what is wrong with a probe, as a phrase that follows "has". Take only the first."""
    from kogtune.fleet.probe_vetting import result_faults

    yield from result_faults(probe)
    yield from _date_faults(probe.recorded_at)


def tuning_faults(tuning: Tuning) -> Iterator[str]:
    """Yield what is wrong with a tuning, as a phrase that follows "has". Take only the first."""
    key, config = tuning.key, tuning.config
    texts = vars(key) | {"driver": tuning.driver or "", "model_name": tuning.model_name or ""}
    del texts["max_batch"]
    for name, text in (*texts.items(), *(("devices", uuid) for uuid in tuning.devices)):
        if text is None or len(text) > _MAX_TEXT or _CONTROL_CHARACTER.search(text):
            yield f"a {name} that is missing, has control characters or is over {_MAX_TEXT:,} characters"
    for name, known in {"backend": tuple(_CONFIGS), "dtype": tuple(DTYPE_BYTES)}.items():
        if texts[name] not in known:
            yield f"the {name} {texts[name]!r:.40}, not one of {', '.join(known)}"
    if key.max_batch not in range(1, 2 if key.backend == "torch" else MAX_BATCH + 1):
        yield f"a max_batch of {key.max_batch}, which the {key.backend} backend is never tuned for"
    expected_range = ANY_CONTEXT if key.is_batched else context_range(tuning.context or 0)
    if key.is_batched and key.context_range != expected_range:
        yield f"the context range {key.context_range!r:.40}, but that of a batch is {expected_range!r}"
    if (tuning.context or 0) < 1 or key.context_range != expected_range:
        yield f"a context of {tuning.context}, which is not in the range {key.context_range!r:.40}"
    if tuning.layers is not None and tuning.layers < 1:
        yield f"{tuning.layers} layers"
    for speed in (tuning.tokens_per_s, 1 if tuning.default_tokens_per_s is None else tuning.default_tokens_per_s):
        if speed is None or not 0 < speed <= _MAX_TOKENS_PER_S:
            yield f"a speed of {speed} tokens/s"
    if not isinstance(config, dict) or not all(isinstance(value, int | str) for value in config.values()):
        yield "a config that is not an object of whole numbers, text and flags"
    # Another kernel version may have other parameters, so its config is left to lookup, which checks every config.
    yield from (fault for fault in _config_faults(config, key.backend) if key.kernel.startswith(_digest(key.backend)))
    yield from _date_faults(tuning.measured_at)


def _config_faults(config: Parameters, backend: str) -> Iterator[str]:
    config_type, choices = _CONFIGS[backend]
    try:
        config_type(**config)
    except TypeError:
        yield f"a config whose parameters are not the {backend} backend's"
    for name, value in config.items():
        legal = choices.get(name, _COUNTS)
        if type(value) is not type(legal[0]) or value not in legal:
            yield f"a config whose {name} is {value!r:.40}"


def _digest(backend: str) -> str:
    """Return the digest of the backend's installed source, which is how its kernel version starts."""
    return source_digest() if backend == "torch" else kernel_digest(backend)


def _date_faults(at: datetime | None) -> Iterator[str]:
    """Reject a missing or future date. The daemon would never find such a row old enough to redo."""
    if not isinstance(at, datetime) or at > utc_now() + _CLOCK_SKEW:
        yield f"the date {at}, which is not in the past"
