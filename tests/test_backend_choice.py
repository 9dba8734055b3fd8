"""Which backend a device gets, and how tunings change that. The cards are stand-ins, so nothing is loaded."""

from dataclasses import asdict

import pytest
from builds import CARDS, card

from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine import target
from kogtune.engine.target import Options, resolve

MODEL = "shape:llama-3.2-1b"


@pytest.fixture
def plug_in(monkeypatch, nothing_shipped):
    def plug(device):
        monkeypatch.setattr(target, "find_device", lambda wanted: device)
        monkeypatch.setattr(target, "free_bytes", lambda device: 80 << 30)

    return plug


def store_tuning(backend, tokens_per_s, context=160):
    placed = resolve(Options(MODEL, backend=backend))
    config = asdict(placed.backend.default_config(placed.placement)) | {"backoff_ns": 32}
    Store().add_tuning(Tuning(placed.key(context), config, context, tokens_per_s, None, None))


@pytest.mark.parametrize("architecture", CARDS)
def test_the_device_decides(plug_in, warnings, architecture):
    plug_in(CARDS[architecture])
    assert resolve(Options(MODEL)).backend.name == ("hopper" if architecture == "sm_90" else "portable")
    assert warnings() == []


@pytest.mark.parametrize("architecture", ["sm_75", "gfx1100"])
def test_a_card_that_neither_kernel_runs_on_falls_back_aloud(plug_in, warnings, kogtune, architecture):
    plug_in(card("A card", architecture, 40, 64))
    assert resolve(Options(MODEL)).backend.name == "torch"
    [warning] = warnings()
    assert f"A card is {architecture}" in warning
    assert f"A card is {architecture}" in kogtune("lookup", MODEL, "--backend", "portable").stderr


def test_a_gpu_refuses_tritons_own_interpreter(plug_in, kogtune, monkeypatch):
    plug_in(CARDS["sm_80"])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET is set" in kogtune("generate", MODEL, "hi").stderr


def test_the_interpreters_copy_of_the_weights_must_fit(kogtune, monkeypatch):
    monkeypatch.setattr(target, "free_bytes", lambda device: 4 << 30)
    assert resolve(Options(MODEL, "cpu")).backend.name == "torch"
    assert "has 4.0 GiB free" in kogtune("generate", MODEL, "hi", "--device", "cpu", "--backend", "portable").stderr


def test_a_cpu_gets_the_interpreter_only_by_name(edited, warnings):
    folder = edited("tiny", dtype="float32")
    usual, named = resolve(Options(folder, "cpu")), resolve(Options(folder, "cpu", "portable"))
    assert (usual.backend.name, usual.placement.spec.dtype) == ("torch", "float32")
    assert (named.backend.name, named.placement.spec.dtype) == ("portable", "bfloat16")
    assert len(warnings()) == 1


@pytest.mark.parametrize(
    ("tunings", "backend", "source"),
    [
        ([("hopper", 1200), ("portable", 1000)], "hopper", "tuned"),
        ([("hopper", 1200), ("portable", 1300)], "portable", "tuned"),
        ([("portable", 1300)], "hopper", "default"),  # nothing says that it beats the other
        ([("hopper", 1200, 1000), ("portable", 1300, 64)], "hopper", "tuned"),  # not the same request
        ([("hopper", 600, 8000), ("portable", 700, 8000)], "portable", "nearest"),
        ([("hopper", 600, 8000), ("portable", 700, 8000), ("hopper", 1200), ("portable", 1000)], "hopper", "tuned"),
    ],
)
def test_the_faster_of_two_like_tunings_wins_unless_a_backend_is_named(plug_in, kogtune_json, tunings, backend, source):
    plug_in(CARDS["sm_90"])
    for tuning in tunings:
        store_tuning(*tuning)
    found = kogtune_json("lookup", MODEL)
    assert (found["backend"], found["source"]) == (backend, source)
    assert ("tiles_ahead" in found["config"]) == (backend == "portable")
    assert kogtune_json("lookup", MODEL, "--backend", "hopper")["backend"] == "hopper"
