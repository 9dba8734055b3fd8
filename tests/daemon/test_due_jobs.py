"""Which conditions make a probe or a tuning due."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.daemon.backoff import Backoff
from kogtune.daemon.due_jobs import Deployment, DeploymentState, Survey, deployments, plan_jobs
from kogtune.daemon.settings import Model, Settings
from kogtune.db.records import Key, Tuning, context_range
from kogtune.engine.tuning.usage_reports import Sample, UsageReport
from kogtune.probes.readings import Locator

HOUR, DAY = 3600, 86400
THEN = datetime(2026, 1, 1)
TUNED_AT = THEN.replace(tzinfo=UTC).timestamp()
GPU, DEPLOYMENT = Locator("cuda:0", "u"), Deployment("m", devices="cuda:0")
KEY = Key("sm_90", "h", "m", "bfloat16", "1k", "hopper", "k")
TUNING = Tuning(KEY, {"warps": 4}, 160, 1000.0, 900.0, "580", measured_at=THEN)
BATCHED = replace(TUNING, key=replace(KEY, context_range="any", max_batch=8), tokens_per_s=8000.0)


def trigger_for(tuning=TUNING, samples=(), age_s=DAY, key=KEY):
    survey = Survey((), {DEPLOYMENT: DeploymentState(DEPLOYMENT, key, (GPU,), "580", tuning, {None: 1})}, {})
    [job] = plan_jobs(survey, {DEPLOYMENT: samples}, Settings(), TUNED_AT + age_s)
    return job.trigger, job.reason


def keyed(**changes):
    return replace(TUNING, key=replace(KEY, **changes))


def replies(count=8, tokens_per_s=850.0, start=1, **changes):
    fields = {"position": 96, "config": TUNING.config, "tokens_per_s": tokens_per_s} | changes
    return [Sample(at=TUNED_AT + start + second, **fields) for second in range(count)]


@pytest.mark.parametrize(
    ("case", "trigger", "reason"),
    [
        ({}, None, "up to date"),
        ({"tuning": None}, "untuned", "no tuning"),
        ({"tuning": keyed(context_range="8k")}, "untuned", "another context range"),
        ({"tuning": keyed(dtype="float16")}, "untuned", "dtype"),
        ({"tuning": keyed(hardware="other")}, "hardware", "other hardware"),
        ({"tuning": keyed(kernel="older")}, "key", "the kernel, Triton or torch"),
        ({"tuning": replace(TUNING, driver="575")}, "driver", "from 575 to 580"),
        ({"age_s": 29 * DAY}, None, "up to date"),
        ({"age_s": 31 * DAY}, "age", "older than 30d"),
        ({"samples": replies()}, "drop", "850.0 tokens/s against the stored 1,000.0"),
        ({"samples": replies(cause="throttling")}, None, "which throttling explains"),
        ({"samples": replies(7) + replies(1, start=9, cause="another process")}, None, "another process explains"),
        ({"samples": replies(), "age_s": HOUR}, None, "tuned less than 6h ago"),
        ({"tuning": replace(keyed(kernel="older"), pinned=True, driver="575"), "age_s": 99 * DAY}, None, "pinned"),
        ({"tuning": replace(keyed(context_range="8k"), pinned=True)}, "untuned", "another context range"),
        ({"tuning": BATCHED, "key": replace(BATCHED.key, max_batch=4)}, "untuned", "another batch size"),
        ({"tuning": BATCHED, "key": BATCHED.key, "samples": replies(tokens_per_s=1000.0)}, None, "up to date"),
        ({"tuning": BATCHED, "key": BATCHED.key, "samples": replies()}, "drop", "1,000.0 for each sequence"),
    ],
)
def test_each_condition_gives_its_trigger_and_reason(case, trigger, reason):
    found = trigger_for(**case)
    assert found[0] == trigger
    assert reason in found[1]


@pytest.mark.parametrize(
    "case",
    [
        {"samples": replies(7)},
        {"samples": replies(tokens_per_s=920.0)},
        {"samples": replies() + replies(1, tokens_per_s=1000.0, start=20)},
        {"samples": replies(position=900)},
        {"samples": replies(config={"warps": 8})},
        {"samples": replies(start=-100)},
        {"samples": replies(), "tuning": replace(TUNING, layers=4)},
    ],
    ids=["brief", "slight", "over", "longer context", "other config", "before the tuning", "timed on fewer layers"],
)
def test_only_a_sustained_drop_at_a_similar_context_triggers_a_retune(case):
    assert trigger_for(**case) == (None, "up to date")


def test_probes_come_first_and_an_engines_speeds_count_for_the_operators_model():
    engines = Deployment("the same, by another name", uuids=("u",))
    state = DeploymentState(DEPLOYMENT, KEY, (GPU,), "580", TUNING, {None: 1})
    survey = Survey((GPU,), {DEPLOYMENT: state, engines: state}, {})
    jobs = plan_jobs(survey, {DEPLOYMENT: (), engines: replies()}, Settings(), TUNED_AT + DAY)
    assert [(job.subject, job.trigger) for job in jobs] == [
        ("probe cuda:0", "hardware"),
        ("tune m (hopper, bfloat16, 1k) on cuda:0", "drop"),
    ]


@given(st.lists(st.integers(2, 200_000), min_size=1, max_size=5))
def test_each_range_that_an_engine_used_is_tuned_within_its_max_context(contexts):
    used = dict.fromkeys(map(context_range, contexts), ())
    report = UsageReport(
        model="m", uuids=("u",), backend="b", dtype="d", max_context=max(contexts), spare_bytes=0, samples=used
    )
    own, *found = deployments(Settings(models=[Model(model="named", contexts=[8000])]), [report])
    assert own == Deployment("named", context=8000)
    assert {context_range(deployment.context or 1) for deployment in found} == set(used)
    assert all((deployment.context or 0) <= max(contexts) for deployment in found)


def test_engines_that_differ_only_in_max_context_are_one_deployment():
    report = UsageReport(
        model="m", uuids=("u",), backend="b", dtype="d", max_context=9000, spare_bytes=0, samples={"1k": replies()}
    )
    [samples] = deployments(Settings(), [report, report.model_copy(update={"max_context": 2000})]).values()
    assert len(samples) == 16


def test_failures_back_off_to_six_hours_and_are_forgotten_once_nothing_is_due():
    backoff = Backoff(60, 6 * HOUR)
    assert [backoff.add("a", "why", 0).delay_s for _ in range(11)][::5] == [60, 1920, 6 * HOUR]
    assert (backoff.pending("a", 6 * HOUR - 1).cause, backoff.pending("a", 6 * HOUR)) == ("why", None)
    backoff.keep_only({"b"})
    assert backoff.add("a", "why", 0).delay_s == 60
