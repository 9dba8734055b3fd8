"""Which config, backend and devices an engine that batches gets. The GPUs are stand-ins, so nothing is loaded."""

from dataclasses import asdict, replace

import pytest

from kogtune import Engine
from kogtune.daemon.due_jobs import Deployment, deployments, plan_jobs
from kogtune.daemon.settings import Settings
from kogtune.daemon.survey import options_for, survey
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.backends.batch import StepOutput
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.tuning.reporter import TokenTimes, UsageReporter
from kogtune.engine.tuning.selection import Tunings
from kogtune.engine.tuning.usage_reports import UsageReportReader

MODEL = "shape:qwen3-0.6b"

pytestmark = pytest.mark.usefixtures("gpus")


def tuning(max_batch=1, speed=100.0, context=160, pinned=False, **where):
    placed = resolve(Options(MODEL, max_batch=max_batch, **where))
    config, device = asdict(placed.backend.default_config(placed.placement)), placed.placement.device
    uuids = tuple(it.uuid for it in placed.placement.devices)
    return Tuning(placed.key(context), config, context, speed, None, device.driver, devices=uuids, pinned=pinned)


def store(*arguments, **keywords):
    Store().add_tuning(stored := tuning(*arguments, **keywords))
    return stored


def tunings(max_batch, **where):
    return Tunings(resolve(Options(MODEL, max_batch=max_batch, **where), check_memory=False), Store())


def test_a_monokernels_config_never_crosses_between_one_sequence_and_a_batch():
    store(1)
    assert (choice := tunings(8).choose(160)).source == "default"
    assert "`kogtune tune --max-batch 8` makes one" in choice.reason
    store(8, backend="portable")
    assert tunings(1, backend="portable").choose(160).source == "default"


def test_a_batch_has_one_tuning_for_every_context_and_the_closest_size_is_nearest():
    eight, two = store(8, context=4000), store(2)
    [choice] = {(it.source, it.tuning.key) for it in map(tunings(8).choose, (1, 4000, 30000))}
    assert choice == ("tuned", eight.key)
    assert [tunings(size).choose(160).tuning for size in (3, 7)] == [two, eight]
    assert (tunings(7).choose(160).source, tunings(7).choose(160).reason) == ("nearest", "tuned for another batch size")


def test_the_torch_backend_batches_with_the_tuning_of_its_shortest_range():
    short = replace(tuning(device="cpu"), config={"threads": 1, "compute_dtype": "float32"})
    Store().add_tuning(short), store(context=4000, device="cpu")
    found = map(tunings(8, device="cpu").choose, (1, 4000))
    assert [(choice.source, choice.tuning) for choice in found] == [("tuned", short)] * 2


def test_a_batch_follows_the_backend_of_one_sequence_until_its_own_tunings_decide_and_always_a_pin():
    def backends():
        return [tunings(size).target.backend.name for size in (1, 8)]

    store(1, 100, backend="hopper"), store(1, 200, backend="portable")
    assert backends() == ["portable", "portable"]
    store(8, 800, backend="portable")
    assert backends() == ["portable", "portable"]
    store(8, 900, backend="hopper")
    assert backends() == ["portable", "hopper"]
    store(1, 200, backend="portable", pinned=True)
    assert backends() == ["portable", "portable"]
    assert tunings(8).target.placement.max_batch == 8
    store(8, 900, backend="hopper", pinned=True)
    assert backends() == ["portable", "hopper"]


def test_auto_gives_a_batch_the_gpus_of_one_sequence_until_this_host_has_tuned_a_batch(monkeypatch):
    def gpus():
        return ["".join(it[-1] for it in tunings(size, devices="auto").target.placement.addresses) for size in (1, 8)]

    shipped = tuning(8).with_origin("shipped")
    monkeypatch.setattr("kogtune.engine.tuning.selection.shipped_tunings", lambda: [shipped])
    store(1, 100, device=0), store(1, 200, devices=[2, 3])
    assert gpus() == ["23", "23"]
    store(8, 700, context=1024, device=1)
    assert gpus() == ["23", "1"]


def test_tune_stores_a_batchs_winner_where_lookup_and_the_daemon_find_it(kogtune, kogtune_json, instant_trials):
    printed = kogtune("tune", MODEL, "--max-batch", 8, "--trials", 1).stdout
    assert "8,000.0 tokens/s for 8 sequences together at context 1,024" in printed
    sources = [kogtune_json("lookup", MODEL, "--max-batch", size)["source"] for size in (1, 4, 8)]
    assert sources == ["default", "nearest", "tuned"]
    [deployment] = deployments(Settings(), UsageReportReader(Store().folder).read())
    assert deployment.max_batch == 8


def report_replies(engine, *neighbours):
    """Record replies that shared their first step with this many others, and return the usage report."""
    reporter = UsageReporter(engine.target, Store().folder)
    for count in neighbours:
        times = TokenTimes()
        list(times.timed([StepOutput(entry, 0) for entry in range(rows)] for rows in (1 + count, *[1] * 10)))
        times.arrivals, times.waits = [step / 100 for step in range(11)], [0.01] * 11
        with reporter.busy():
            reporter.record(engine.choose(9000), 9000, 20, times)
    reporter.report()
    [report] = UsageReportReader(Store().folder).read()
    return report


@pytest.mark.parametrize(("device", "max_batch", "context_range"), [(0, 8, "any"), ("cpu", 1, "1k")])
def test_an_engine_that_batches_reports_its_one_key_and_only_replies_that_ran_alone(device, max_batch, context_range):
    report = report_replies(tunings(8, device=device), 0, 7, 0, 1)
    assert report.max_batch == max_batch
    assert {name: len(samples) for name, samples in report.samples.items()} == {context_range: 2}


def test_a_real_engine_reports_no_speed_for_requests_that_it_decoded_together(model):
    engine = Engine(model("tiny"), "cpu", max_batch=2)
    engine.generate([1] * 40, 12, ignore_end=True)
    with engine.stream([1] * 100, 10**6, ignore_end=True) as neighbour:
        next(neighbour)
        engine.generate([2] * 20, 12, ignore_end=True)
    del engine, neighbour
    [report] = UsageReportReader(Store().folder).read()
    positions = {sample.position for sample in report.samples["1k"]}
    assert (40 + 6 in positions, 20 + 6 in positions) == (True, False)


def test_the_daemon_tunes_a_reported_batch_with_memory_for_all_of_it_and_keeps_its_context():
    def job():
        jobs = plan_jobs(survey(list(managed), Store()), managed, Settings(), now=0)
        return jobs[-1], jobs[-1].deployment_state

    engine = tunings(8)
    managed = deployments(Settings(), [report_replies(engine)])
    due, state = job()
    assert (due.subject, due.trigger) == (f"tune {MODEL} (hopper, bfloat16, batch of 8) on cuda:0", "untuned")
    assert resolve(options_for(state.deployment)).key(state.deployment.context) == state.key == engine.target.key(1)
    [alone] = survey([Deployment(MODEL, context=1024)], Store()).states.values()
    position_bytes = 2 * 28 * 8 * 128 * 2
    assert state.needed_bytes[None] - alone.needed_bytes[None] >= 7 * 1024 * position_bytes
    store(8, context=8000)
    due, state = job()
    assert (due.trigger, state.deployment.context) == (None, 8000)


def test_the_daemon_tunes_the_torch_backend_for_one_sequence_whatever_the_settings_say():
    [state] = survey([Deployment(MODEL, "cpu", context=4000, max_batch=8)], Store()).states.values()
    assert (state.deployment.max_batch, state.key) == (1, resolve(Options(MODEL, "cpu")).key(4000))


def test_drafts_for_one_request_take_the_tunings_of_the_build_that_they_need():
    single, eight = store(1), store(8)
    drafting = tunings(1, speculate="ngram")
    assert [drafting.choose(context).tuning for context in (160, 9000)] == [eight, eight]
    assert (drafting.target.placement.max_batch, drafting.target.placement.has_drafts) == (1, True)
    assert Tunings(tunings(1, speculate=MODEL).target.draft, Store()).choose(160).tuning == single
    packed = store(1, quantize="fp8")  # which has the batched build already, and so keeps its bits
    assert tunings(1, speculate="ngram", quantize="fp8").choose(160).tuning == packed


def test_the_watch_on_speed_times_only_steps_without_drafts(monkeypatch):
    plain, drafting = (0.001, [StepOutput(0, 1)]), (0.004, [StepOutput(0, 1, None, 7)] * 8)
    now, times = [0.0], TokenTimes()
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def steps():
        for seconds, outputs in ([drafting] * 3 + [plain] * 4) * 3:
            now[0] += seconds
            yield outputs

    assert len(list(times.timed(steps()))) == 21
    assert (times.is_alone, times.accepted) == (True, 63)
    assert [times.backend_speed(runs_ahead) for runs_ahead in (True, False)] == pytest.approx([1000, 1000])
