"""Probe data for tests: what tests/record.py recorded on real cards, and synthetic timings."""

import json
from pathlib import Path

import numpy as np

from kogtune.probes.chiplets import Timings
from kogtune.probing import Probe

DATA = Path(__file__).parents[1] / "data"


def atomics(card):
    with np.load(DATA / f"atomics-{card}.npz") as file:
        return Timings(file["cycles"].astype(float), file["sites"], int(file["stride_bytes"]))


def probe_json(card):
    """Return what `kogtune probe --json` printed on that card."""
    return json.loads((DATA / f"probe-{card}.json").read_text())


def probe(card):
    return Probe.from_json(probe_json(card)["devices"][0])


def made_up(pair_cycles, sites, stride_bytes=512, noise=5.0, seed=0):
    """Return timings of `pair_cycles[SM, address]` plus an offset per SM and per address, noise and rare spikes."""
    rng, (ctas, addresses) = np.random.default_rng(seed), pair_cycles.shape
    cycles = pair_cycles + rng.uniform(0, 40, (ctas, 1)) + rng.uniform(0, 40, addresses)
    shape = 4, ctas, addresses
    cycles = cycles + rng.normal(0, noise, shape) + 5000 * (rng.random(shape) < 0.001)
    return Timings(cycles, np.asarray(sites), stride_bytes)


def halves(sites, addresses, noise=5.0):
    """Return timings of a card with two chiplets: the odd SMs and the even ones. Each address is one page."""
    homes = np.random.default_rng(1).integers(0, 2, addresses)
    return made_up(280 + 190 * (np.arange(sites)[:, None] % 2 != homes), range(sites), 4096, noise)
