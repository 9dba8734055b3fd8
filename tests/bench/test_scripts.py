"""The parts of the benchmark scripts that need no GPU."""

import sys

import pytest

from tests.benchmarks import chart, decode, vllm_peer

ROWS = decode.ROWS
SMALL = [row for row in ROWS if row.shape in ("smollm2-135m", "llama-3.2-1b")]
FAKE_WORKER = """
import json, sys
model = json.loads(input())
if model["quantize"]:
    sys.exit("out of memory")
print("ready", flush=True)
input()
print(json.dumps({row["name"]: row["requests"] * row["new_tokens"] for row in model["rows"]}), flush=True)
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_peer, "WORKER", path := tmp_path / "worker.py")
    return path


def test_the_docs_have_the_rows_and_columns_that_the_script_prints():
    table = chart.read_table()
    assert list(table[0]) == list(decode.HEADER)
    documented = [(it["Shape"], it["Kernel"], int(it["Requests"]), it["Tokens in/out"]) for it in table]
    lengths = "{0.prompt_tokens:,}/{0.new_tokens:,}".format
    assert documented == [(row.shape, row.backend, row.requests, lengths(row.workload)) for row in ROWS]


def test_the_chart_shows_the_table():
    assert chart.CHART.read_text("utf-8") == chart.draw(chart.charted_speeds()), "run tests.benchmarks.chart"


def test_vllm_times_each_kind_of_work_once_in_groups_that_fit():
    groups = vllm_peer.in_groups(vllm_peer.models_for(ROWS), card_bytes := 80 * 10**9)
    timed = [row["name"] for group in groups for model in group for row in model.rows]
    assert sorted(timed) == sorted({row.work for row in ROWS})
    assert max(sum(model.memory_bytes for model in group) for group in groups) <= card_bytes


def test_an_engine_that_fails_costs_only_its_own_rows(worker, capfd):
    worker.write_text(FAKE_WORKER)
    speeds = vllm_peer.vllm_speeds(sys.executable, SMALL, card_bytes=12 * 10**9)
    assert speeds == {row.work: row.requests * row.workload.new_tokens for row in SMALL if not row.quantize}
    assert "out of memory" in capfd.readouterr().err


def test_an_interpreter_without_vllm_is_an_error(worker):
    worker.write_text("import no_such_module")
    with pytest.raises(SystemExit, match="vLLM timed no row"):
        vllm_peer.vllm_speeds(sys.executable, SMALL[:1], card_bytes=12 * 10**9)
