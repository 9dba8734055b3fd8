"""Cancelling, timeouts and memory errors in both monokernels."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from kogtune import Engine, KogtuneError
from kogtune.db.store import Store
from kogtune.engine.runtime import self_check
from kogtune.engine.sampling.sampler import Sampler

pytestmark = pytest.mark.gpu


def regridded(monkeypatch, kernel, programs):
    monkeypatch.setitem(kernel._launcher._kernels, kernel._build, [kernel._build.compile()[programs, 1, 1]])


@pytest.mark.parametrize("prompt", [[1, 2, 3], [1, 2, 3] * 200], ids=["short", "streamed"])
def test_cancelling_ends_the_kernel_early_and_the_next_request_works(backend, prompt):
    engine = Engine("shape:smollm2-135m", backend=backend)
    expected = engine.generate(prompt, 20).token_ids
    with engine.stream(prompt, 7000) as stream:
        next(stream)
        assert not torch.cuda.current_stream().query()  # the token came while the kernel ran
    assert torch.cuda.current_stream().query()
    assert engine._core.backend._mailbox.chosen[511, 0] == -1  # the last step of its first launch
    assert engine.generate(prompt, 20).token_ids == expected


def test_dropping_a_stream_ends_the_kernel(backend):
    engine = Engine("shape:smollm2-135m", backend=backend)
    next(engine.stream([1, 2, 3], 8000))
    assert torch.cuda.current_stream().query()
    assert engine._core.backend._mailbox.chosen[511, 0] == -1


def test_the_kernel_itself_stops_at_an_end_token(model, loaded, backend):
    kernel = loaded(model("llama3"), backend)
    free = list(kernel.decode([5], Sampler(50, 1.0)))
    tokens = kernel.decode([5], Sampler(50, 1.0, end_tokens=frozenset({free[9]})))
    next(tokens)
    torch.cuda.synchronize()
    last = free.index(free[9])
    assert kernel._mailbox.chosen[:50, 0].tolist() == free[: last + 1] + [-1] * (49 - last)


@pytest.mark.parametrize("protocol", ["tagged", "counter"])
@pytest.mark.parametrize("name", ["tiny", "wide"])
def test_a_cta_that_never_answers_is_an_error_and_the_next_request_works(
    model, loaded, backend, monkeypatch, name, protocol
):
    monkeypatch.delenv("KOGTUNE_WAIT_TIMEOUT_MS", raising=False)
    kernel = loaded(model(name), backend, protocol=protocol)
    expected = list(kernel.decode([1, 2], Sampler(20)))
    with monkeypatch.context() as patch:
        regridded(patch, kernel, kernel._build.config.programs - 1)
        with pytest.raises(KogtuneError, match="gave up after waiting 2000 ms"):
            next(kernel.decode([1, 2], Sampler(5000)))
    assert list(kernel.decode([1, 2], Sampler(20))) == expected


def test_a_grid_that_cannot_be_resident_is_refused(model, loaded, backend, monkeypatch):
    too_many = torch.cuda.get_device_properties().multi_processor_count + 1
    with pytest.raises(KogtuneError, match="can't all be resident"):
        loaded(model("tiny"), backend, programs=too_many)
    kernel = loaded(model("tiny"), backend)
    with monkeypatch.context() as patch:
        regridded(patch, kernel, 64 * too_many)  # as when the driver gives a process fewer SMs than it reports
        with pytest.raises(KogtuneError, match="too many blocks"):
            next(kernel.decode([1], Sampler(5)))
    assert len(list(kernel.decode([1], Sampler(5)))) == 5


def test_float32_falls_back_with_a_warning(model, warnings):
    assert Engine(model("tiny"), dtype="float32").backend == "torch"
    assert "slower torch backend" in warnings()[0]


SANITIZED = """
import sys
from kogtune import Engine
for folder in sys.argv[2:]:
    engine = Engine(folder, backend=sys.argv[1], max_context=263)
    assert len(engine.generate([1] * 250, 20, temperature=1.0).token_ids) == 13  # into split-KV, and to the cache's end
    assert len(engine.generate([1], 2, 1.0, top_k=9, top_p=0.5, ignore_end=True).token_ids) == 2
    assert engine.logits([1, 2]).isfinite().all()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean(model, backend):
    # With torch's allocator off, every tensor has bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "KOGTUNE_WAIT_TIMEOUT_MS": "120000"}
    command = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", "--kernel-name", "kns=decode"]
    command += [
        sys.executable,
        "-P",
        "-c",
        SANITIZED,
        backend,
        model("ragged"),
        model("qwen3"),
        model("lanes-eight-quiet-ffn"),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_first_start_on_an_unproven_card_checks_the_kernel(model, backend, monkeypatch, warnings):
    monkeypatch.setattr(self_check, "_is_unproven", lambda device: True)
    assert Engine(model("qwen3"), backend=backend).backend == backend
    assert len(list((Store().folder / "checked").iterdir())) == 1
    assert [it.partition(":")[0] for it in warnings()] == ["Using the default config"]
