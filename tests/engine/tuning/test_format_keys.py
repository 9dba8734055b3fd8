"""Each format of a model has its own tunings, pins and daemon jobs. The GPUs are stand-ins, so nothing is loaded."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.daemon import settings
from kogtune.daemon.due_jobs import Deployment, deployments, plan_jobs
from kogtune.daemon.survey import options_for, survey
from kogtune.db.records import Key
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.tuning.reporter import UsageReporter
from kogtune.engine.tuning.usage_reports import UsageReportReader
from kogtune.report.page import render
from kogtune.tuner.tune import tune

MODEL, INT4, FP8 = "shape:qwen3-0.6b", "int4-g128-bf16", "fp8-row-bf16"
ROUNDED = MODEL, "--quantize", "int4"

pytestmark = pytest.mark.usefixtures("gpus", "instant_trials")


def due_jobs(named=()):
    """Return the tuning jobs for the usage reports so far, and for these models of the daemon's settings."""
    loaded = settings.load(None, named, {})
    managed = deployments(loaded, UsageReportReader(Store().folder).read())
    return [job for job in plan_jobs(survey(list(managed), Store()), managed, loaded, now=0) if job.deployment_state]


def test_a_tuning_applies_to_its_own_format_only(kogtune, kogtune_json):
    def sources():
        flags = (), ("--quantize", "fp8"), ("--quantize", "int4")
        return [kogtune_json("lookup", MODEL, *flag)["source"] for flag in flags]

    kogtune("tune", MODEL, "--trials", 1)
    assert sources() == ["tuned", "default", "default"]
    reason = kogtune_json("lookup", *ROUNDED, "--max-batch", 8)["reason"]
    assert f"in {INT4} has no tuning" in reason
    assert "`kogtune tune --quantize int4 --max-batch 8`" in reason
    assert kogtune_json("tune", *ROUNDED, "--trials", 1)["quantization"] == INT4
    assert sources() == ["tuned", "default", "tuned"]
    assert [entry["quantization"] for entry in kogtune_json("history", *ROUNDED)["entries"]] == [INT4]
    for command in ("lookup", "history", "pin"):
        assert INT4 in kogtune(command, *ROUNDED).stdout
    assert f"bfloat16, {INT4}, 1k context" in render(Store())
    assert [job.trigger for job in due_jobs()] == [None, None]


def test_a_pin_holds_one_format_and_its_printed_command_releases_it(kogtune):
    kogtune("tune", *ROUNDED, "--trials", 1), kogtune("pin", *ROUNDED)
    assert kogtune("tune", MODEL, "--quantize", "fp8", "--trials", 1).exit_code == 0
    command = kogtune("tune", *ROUNDED, "--trials", 1).stderr.split("`")[1]
    assert kogtune(*shlex.split(command)[1:]).exit_code == 0
    assert kogtune("tune", *ROUNDED, "--trials", 1).exit_code == 0


def test_a_stored_config_that_the_format_cannot_run_is_never_chosen(kogtune, kogtune_json):
    kogtune("tune", *ROUNDED, "--trials", 1)
    [tuning] = Store().current_tunings()
    Store().add_tuning(replace(tuning, config={**tuning.config, "tile_width": 2048, "ring_kib": 128}))
    found = kogtune_json("lookup", *ROUNDED)
    assert (found["source"], found["config"]["tile_width"]) == ("default", 1024)
    assert "4-bit" in found["reason"]


def test_an_export_carries_the_format(kogtune, kogtune_json, tmp_path):
    file, elsewhere = tmp_path / "export.parquet", ("--db", tmp_path / "other.duckdb")
    kogtune("tune", *ROUNDED, "--trials", 1), kogtune("export", file)
    assert kogtune_json("import", file, *elsewhere)["tunings"] == 1
    assert [kogtune_json("lookup", *it, *elsewhere)["source"] for it in (ROUNDED, [MODEL])] == ["tuned", "default"]


@given(st.text('"\\u01b-\x1b\n'))
def test_any_text_in_an_imported_key_gives_a_printable_format(text):
    key = Key("a", "h", f'{text}"int4-{text}"', "d", "1k", "b", "k")
    assert (key.quantization or "").isprintable()


def test_the_daemon_tunes_the_formats_that_engines_and_its_settings_name():
    engine = resolve(Options(MODEL, quantize="int4"))
    UsageReporter(engine, Store().folder).report()
    named, reported = due_jobs([{"model": MODEL, "quantize": "fp8"}])
    assert named.subject == f"tune {MODEL} (hopper, bfloat16, {FP8}, 1k) on cuda:0"
    assert resolve(options_for(reported.deployment_state.deployment)).key(1) == engine.key(1)


@pytest.mark.parametrize("kind", ["int8", "mxfp4"])
def test_a_format_that_cannot_be_rounded_to_is_not_offered(kogtune, kind):
    with pytest.raises(KogtuneError, match=rf"bad models\[0\].quantize, '{kind}'"):
        settings.load(None, [{"model": MODEL, "quantize": kind}], {})
    result = kogtune("lookup", MODEL, "--quantize", kind)
    assert (result.exit_code, "is not one of 'fp8', 'int4'." in result.stderr) == (2, True)


def test_a_jobs_memory_counts_the_packed_bytes():
    plain, packed = survey(
        [Deployment("shape:qwen3-32b", quantize=it) for it in (None, "int4")], Store()
    ).states.values()
    assert packed.needed_bytes[None] < 0.45 * plain.needed_bytes[None]


def test_a_search_on_a_few_layers_has_the_whole_models_format_and_key(monkeypatch):
    compiled = []

    def builder(backend, placement):
        return lambda config: SimpleNamespace(compile=lambda: compiled.append(placement.spec))

    monkeypatch.setattr("kogtune.tuner.tune.gpu_builder", builder)
    whole = resolve(options := Options(MODEL, quantize="int4"))
    tuning = tune(replace(options, layers=2), Store(), 3, 60, None, None).tuning
    assert (tuning.key, tuning.layers, compiled) == (whole.key(1), 2, [whole.placement.spec])
    [searched] = Store().all_trials()
    assert (searched.quantization, searched == tuning.key) == (INT4, False)
