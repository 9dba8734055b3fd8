"""Timings to test the analysis on: recorded from real cards by record.py, or made up."""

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
    """What `kogtune probe --json` printed."""
    return json.loads((DATA / f"probe-{card}.json").read_text())


def probe(card):
    return Probe.from_json(probe_json(card)["devices"][0])


def made_up(pair_cycles, sites, stride_bytes=512, noise=5.0, seed=0):
    """Some SMs and some addresses are slower whoever they meet, and now and then a chain is interrupted."""
    chance, (programs, addresses) = np.random.default_rng(seed), pair_cycles.shape
    cycles = pair_cycles + chance.uniform(0, 40, (programs, 1)) + chance.uniform(0, 40, addresses)
    shape = 4, programs, addresses
    cycles = cycles + chance.normal(0, noise, shape) + 5000 * (chance.random(shape) < 0.001)
    return Timings(cycles, np.asarray(sites), stride_bytes)


def halves(sites, addresses, noise=5.0):
    """Odd SMs are one half, and each address is a page."""
    homes = np.random.default_rng(1).integers(0, 2, addresses)
    return made_up(280 + 190 * (np.arange(sites)[:, None] % 2 != homes), range(sites), 4096, noise)
