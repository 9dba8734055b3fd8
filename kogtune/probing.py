"""Probes, kept in the store."""

import logging
from contextlib import suppress

from kogtune.db.store import Store
from kogtune.probes.identity import Device
from kogtune.probes.measure import measure
from kogtune.probes.results import Bandwidth, Measurements

log = logging.getLogger("kogtune")


def probe(device: Device, store: Store, quick: bool = False) -> Measurements:
    log.info("Probing %s (%s).", device.name, device.address)
    measurements = measure(device, quick)
    store.add_probe(device.hardware.key, device.driver, measurements.to_json(device))
    return measurements


def stored_or_probed(device: Device, store: Store) -> Measurements:
    """The latest probe of this hardware and driver that measured a bandwidth, or a new one."""
    if stored := store.latest_probe(device.hardware.key, device.driver):
        with suppress(KeyError, TypeError):  # another version's record
            measurements = Measurements.from_json(stored)
            if isinstance(measurements.bandwidth, Bandwidth):
                return measurements
    return probe(device, store, quick=True)
