"""Tests `kogtune bench --batch`."""

import pytest

from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.loader.target import Options, resolve

BRIEFLY = "--device", "cpu", "--prompt-tokens", 4, "--new-tokens", 6, "--runs", 1


@pytest.mark.parametrize(
    ("flags", "batch", "max_batch", "batches"),
    [
        (("--batch", 3), 3, 3, 1),
        (("--batch", 4, "--max-batch", 2), 4, 2, 2),
        (("--max-batch", 8), 1, 8, 1),
    ],
)
def test_a_step_reads_the_weights_once_and_each_sequences_kv(
    model, kogtune_json, monkeypatch, flags, batch, max_batch, batches
):
    sizes, usual = [], TorchBackend.run
    monkeypatch.setattr(TorchBackend, "run", lambda self, entries: sizes.append(len(entries)) or usual(self, entries))
    found = kogtune_json("bench", model("tiny"), *BRIEFLY, "--dtype", "float32", *flags)
    assert (found["batch"], found["max_batch"], max(sizes)) == (batch, max_batch, min(batch, max_batch))
    dims = resolve(Options(model("tiny"), "cpu")).placement.spec.dims
    values = batches * dims.streamed_parameters + batch * dims.cached_values(4 + 3)
    assert found["bytes_per_token"] == pytest.approx(4 * values / batch, abs=4)
    read_gb_per_s = found["tokens_per_s"] * found["bytes_per_token"] / 1e9
    assert found["ceiling_fraction"] == pytest.approx(read_gb_per_s / found["ceiling_gb_per_s"])


def test_more_requests_than_the_largest_batch_wait_their_turn(model, kogtune):
    printed = kogtune("bench", model("tiny"), *BRIEFLY, "--batch", 9).stdout
    assert "batch 9 (max_batch 8)" in printed
    assert "Each request" in printed


def test_what_a_batch_cannot_do_is_refused_by_name(model, kogtune, refused):
    assert "can't go with --batch" in kogtune("bench", model("tiny"), "--batch", 2, "--baseline").stderr
    assert "max_batch must be" in refused("bench", model("tiny"), "--max-batch", 9)


@pytest.mark.slow
def test_a_trace_runs_the_whole_batch(model, kogtune_json, tmp_path, monkeypatch):
    traced, usual = [], MonokernelBackend.trace

    def trace(self, prompts, steps):
        traced.append(len(prompts))
        return usual(self, prompts, steps)

    monkeypatch.setattr(MonokernelBackend, "trace", trace)
    flags = "--backend", "portable", "--new-tokens", 2, "--batch", 2, "--trace", "-o", tmp_path / "trace.json"
    found = kogtune_json("bench", model("mini-shallow"), *BRIEFLY, *flags)["trace"]
    assert (traced, found.get("reason")) == ([2], None)
    assert found["phases"]["all"]["computing_us"] > 0
