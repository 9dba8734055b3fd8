"""Find the stored tuning, if any, that best matches a key."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from kogtune.db.records import CONTEXT_RANGES, Key, Parameters, Tuning

Source = Literal["tuned", "nearest", "default"]

# One sequence and a batch run different builds of a kernel, so a config of one says nothing about the other.
# The same goes for two formats of the weights, which differ in "model".
_MUST_MATCH = "model", "backend", "architecture", "lanes", "is_batched"
# The fields in which a "nearest" match may differ from the key, most important first.
_DIFFERENCES = {
    "hardware": "other hardware of this architecture",
    "kernel": "another version of the kernel",
    "max_batch": "another batch size",
    "context_range": "another context range",
    "dtype": "another dtype",
}


@dataclass(frozen=True)
class Match:
    """The result of a lookup. `tuning` is None when the source is "default"."""

    source: Source
    reason: str
    tuning: Tuning | None = None


def find(
    tunings: Iterable[Tuning],
    key: Key,
    driver: str | None,
    objection: Callable[[Parameters], str | None],
    quantize: str | None = None,
) -> Match:
    """Return the best match for `key`: a pinned tuning, else the nearest. Of equally near tunings, the first wins.

    `objection` returns the reason why a config can't run here, or None if it can. `quantize` is for `tune_command`.
    """
    related = [tuning for tuning in tunings if all(getattr(tuning.key, it) == getattr(key, it) for it in _MUST_MATCH)]
    if not related:
        scope = f"{key.scope} on " if key.is_batched else ""
        model = f"this model in {key.quantization}" if key.quantization else "this model"
        return Match(
            "default", f"{model} has no tuning for {scope}this device; `{tune_command(key, quantize)}` makes one"
        )
    usable = [tuning for tuning in related if objection(tuning.config) is None]
    if not usable:
        return Match("default", f"no stored tuning can run here, as {objection(related[0].config)}")
    if pinned := next(iter(pins(usable, key)), None):
        kernel = "" if pinned.key == key else ", and tuned for another version of the kernel"
        return Match("nearest" if kernel else "tuned", f"pinned by an operator{kernel}", pinned)
    best = min(usable, key=lambda tuning: _distance(tuning.key, key))
    if best.origin == "shipped":  # an upgrade must not replace a host's own tuning with a shipped one
        own = (it for it in usable if it.origin != "shipped" and it.key.without_kernel() == best.key.without_kernel())
        best = next(own, best)
    if best.key != key:
        differences = (text for field, text in _DIFFERENCES.items() if getattr(best.key, field) != getattr(key, field))
        return Match("nearest", f"tuned for {' and '.join(differences)}", best)
    reason = f"tuned for this device, model and kernel at a context of {best.context}"
    if key.is_batched:
        reason += f", in {key.scope}"
    if best.layers:
        reason += f", on {best.layers} of its layers"
    if best.origin == "shipped":
        reason += "; it came with kogtune"
    if best.driver != driver:
        reason += f"; the driver was {best.driver} then, so a retune is due"
    return Match("tuned", reason, best)


def pins(current: Iterable[Tuning], key: Key) -> list[Tuning]:
    """Return the pinned tunings that apply to `key`, whatever their kernel version."""
    return [tuning for tuning in current if tuning.pinned and tuning.key.without_kernel() == key.without_kernel()]


def tune_command(key: Key, quantize: str | None) -> str:
    """Return the command that makes a tuning for this key, for use in advice.

    `quantize` is the caller's option, since the key doesn't say whether that or the checkpoint gave the format.
    """
    return (
        "kogtune tune" + f" --quantize {quantize}" * bool(quantize) + f" --max-batch {key.max_batch}" * key.is_batched
    )


def _distance(stored: Key, wanted: Key) -> tuple[int, ...]:
    """Return a sort key that is lowest for the stored key nearest to the wanted one."""
    order = {name: index for index, name in enumerate(CONTEXT_RANGES)}
    stored_range, wanted_range = (order.get(key.context_range, -len(order)) for key in (stored, wanted))
    return (
        stored.hardware != wanted.hardware,
        stored.kernel != wanted.kernel,
        abs(stored.max_batch - wanted.max_batch),
        abs(stored_range - wanted_range),
        stored.dtype != wanted.dtype,
    )
