"""Name the hardware that a tuning was measured on. A tuning's key holds its properties, but not its name."""

from pydantic import TypeAdapter, ValidationError

from kogtune.db.bundle import SHIPPED, read
from kogtune.db.records import Key
from kogtune.db.store import Store
from kogtune.probes.identity import Hardware

_HARDWARE = TypeAdapter(Hardware)


def card_names(store: Store) -> dict[str, str]:
    """Map hardware keys to the names in their probes: the shipped ones, imported ones and this host's."""
    probes = *read(SHIPPED).probes, *store.current_probes()
    return {probe.hardware: str(probe.result["name"]) for probe in probes if probe.result.get("name")}


def describe_hardware(key: Key) -> str:
    """Describe hardware that has no probe, in enough detail to tell two cards of one architecture apart."""
    try:
        hardware = _HARDWARE.validate_json(key.hardware)
    except ValidationError:
        return key.architecture
    if hardware.cpu_model:
        return f"{hardware.cpu_model} with {hardware.units} cores"
    described = f"{key.architecture} with {hardware.units} {'CUs' if key.architecture.startswith('gfx') else 'SMs'}"
    if hardware.memory_bus_bits and hardware.memory_clock_mhz:
        described += f" and {hardware.memory_bus_bits:,}-bit memory at {hardware.memory_clock_mhz:,} MHz"
    return described
