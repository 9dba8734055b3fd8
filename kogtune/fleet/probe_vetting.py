"""Check that an imported probe is one that `kogtune probe` could have produced."""

import sys
from collections.abc import Iterator

from kogtune.db.records import StoredProbe
from kogtune.engine.backends.registry import BACKENDS
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.probing import Probe
from kogtune.tuner.space import SPACES

# Other code divides by these fields, so they must not be zero.
_DIVISORS = "read_gb_per_s", "stream_gb_per_s", "latency_us", "median", "curve", "units"


def result_faults(probe: StoredProbe) -> Iterator[str]:
    """Yield what is wrong with a probe's result, as a phrase that follows "has"."""
    read = Probe.from_json(probe.result)
    if read is None:
        yield "a result that `kogtune probe` didn't write"
    elif not _has_sound_numbers(read.to_json()) or not _can_guide_a_search(read):
        yield "a result that no device could produce"
    elif (read.device.hardware.key, read.device.driver) != (probe.hardware, probe.driver):
        yield "the result of another hardware or driver"


def _has_sound_numbers(value: object, name: str = "") -> bool:
    if isinstance(value, dict):
        return all(_has_sound_numbers(inner, key) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return all(_has_sound_numbers(inner, name) for inner in value)
    return not isinstance(value, int | float) or (1e-3 if name in _DIVISORS else 0) <= value < 1e15


def _can_guide_a_search(probe: Probe) -> bool:
    """Return whether the search spaces can be built from this probe. Building them covers every field they read."""
    placement = Placement(read_spec(SHAPES["llama-3.2-1b"]), (probe.device,), 160, sys.maxsize)
    try:
        for name, backend in BACKENDS.items():
            if not backend.unsupported(placement):
                SPACES[name](placement, probe.found, placement.max_context)
    except (ArithmeticError, LookupError, ValueError):
        return False
    return True
