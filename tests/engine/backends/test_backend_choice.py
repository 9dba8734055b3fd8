"""Which backend a device gets, and how tunings change that. The cards are stand-ins, so nothing is loaded."""

from dataclasses import asdict, replace

import pytest
import torch

from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.loader import target
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel import devices
from kogtune.kernels.releases import RELEASE
from kogtune.tuner import weight_formats
from tests.support.builds import CARDS, card

MODEL = "shape:llama-3.2-1b"


@pytest.fixture
def plug_in(monkeypatch, nothing_shipped):
    def plug(device):
        monkeypatch.setattr(target, "find_device", lambda wanted: device)
        monkeypatch.setattr(target, "free_bytes", lambda device: 80 << 30)
        monkeypatch.setattr(weight_formats, "total_bytes", lambda device: 80 << 30)

    return plug


def store_tuning(backend, tokens_per_s, context=160):
    placed = resolve(Options(MODEL, backend=backend))
    config = asdict(placed.backend.default_config(placed.placement)) | {"backoff_ns": 32}
    Store().add_tuning(Tuning(placed.key(context), config, context, tokens_per_s, None, None))


@pytest.mark.parametrize("architecture", CARDS)
def test_the_device_decides_the_default_backend(plug_in, warnings, architecture):
    plug_in(CARDS[architecture])
    assert resolve(Options(MODEL)).backend.name == ("hopper" if architecture == "sm_90" else "portable")
    assert warnings() == []


@pytest.mark.parametrize("architecture", ["sm_75", "sm_110" if RELEASE == (3, 6) else "sm_190", "gfx1100"])
def test_a_card_that_neither_kernel_runs_on_falls_back_with_a_warning(plug_in, warnings, kogtune, architecture):
    plug_in(card("A card", architecture, 40, 64))
    assert resolve(Options(MODEL)).backend.name == "torch"
    [warning] = warnings()
    assert f"A card is {architecture}" in warning
    assert f"A card is {architecture}" in kogtune("lookup", MODEL, "--backend", "portable").stderr


@pytest.mark.parametrize(("architecture", "shared_kib", "ring_kib"), [("sm_100", 227, 192), ("sm_120", 99, 64)])
def test_on_blackwell_the_ring_runs_once_it_has_won(plug_in, kogtune_json, architecture, shared_kib, ring_kib):
    plug_in(card("A card", architecture, 148, shared_kib))
    assert [backend.name for backend in resolve(Options(MODEL)).candidates] == ["portable", "hopper"]
    store_tuning("hopper", 2000)
    assert kogtune_json("lookup", MODEL)["backend"] == "portable"
    store_tuning("portable", 1000)
    found = kogtune_json("lookup", MODEL)
    assert (found["backend"], found["config"]["ring_kib"]) == ("hopper", ring_kib)


def test_a_monokernel_is_refused_across_several_amd_gpus(plug_in, warnings, refused, monkeypatch):
    def gpus(*numbers):
        found = tuple(replace(CARDS["gfx942"], address=f"cuda:{number}", uuid=str(number)) for number in numbers)
        monkeypatch.setattr(target, "find_devices", lambda wanted: found)
        return Options(MODEL, devices=numbers)

    plug_in(CARDS["gfx942"])
    assert resolve(gpus(0, 0)).backend.name == "portable"
    assert resolve(gpus(0, 1)).backend.name == "torch"
    [warning] = warnings()
    assert "several AMD GPUs" in warning
    assert "several AMD GPUs" in refused("lookup", MODEL, "--devices", "0,1", "--backend", "portable")


@pytest.mark.parametrize("command", [("lookup", MODEL), ("lookup", MODEL, "--devices", "auto"), ("probe",)])
def test_a_driver_that_is_too_old_is_named_with_its_fix(refused, monkeypatch, command):
    def fail(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("current_device", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, fail)
    line = refused(*command)
    assert all(words in line for words in ("too old", "driver 580", "CUDA 12.6", "--device cpu"))


def test_a_card_that_is_older_than_torchs_build_is_named(refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_120"])
    monkeypatch.setattr(devices, "identify", lambda address: card("V100", "sm_70", 80, 96))
    assert "V100 is sm_70, and this build starts at sm_75" in refused("lookup", MODEL, "--device", 0)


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
        ([("portable", 1300)], "hopper", "default"),  # hopper has no tuning to compare it with
        ([("hopper", 1200, 1000), ("portable", 1300, 64)], "hopper", "tuned"),  # timed at different contexts
        ([("hopper", 600, 8000), ("portable", 700, 8000)], "portable", "nearest"),
        ([("hopper", 600, 8000), ("portable", 700, 8000), ("hopper", 1200), ("portable", 1000)], "hopper", "tuned"),
    ],
)
def test_the_faster_comparable_tuning_wins_unless_a_backend_is_named(plug_in, kogtune_json, tunings, backend, source):
    plug_in(CARDS["sm_90"])
    for tuning in tunings:
        store_tuning(*tuning)
    found = kogtune_json("lookup", MODEL)
    assert (found["backend"], found["source"]) == (backend, source)
    assert ("tiles_ahead" in found["config"]) == (backend == "portable")
    assert kogtune_json("lookup", MODEL, "--backend", "hopper")["backend"] == "hopper"
