"""Checks another host's tuning on this host's device."""

from dataclasses import asdict, replace

from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.loader.target import Options
from kogtune.probing import stored_or_probed
from kogtune.tuner.sites import MakeRunner
from kogtune.tuner.trial import TrialRunner
from kogtune.tuner.workloads import resolve_for_trials, work_for, workload_for


def check_tuning(
    tuning: Tuning, options: Options, store: Store, context: int | None, make_runner: MakeRunner = TrialRunner
) -> Tuning | str:
    """Run a trial of another host's tuning. Return it as it is measured here, or else the reason why it fails."""
    whole = resolve_for_trials(replace(options, layers=None), context, check_memory=False)
    if objection := whole.backend.objection(tuning.config, whole.placement):
        return objection
    target = resolve_for_trials(options, context)
    workload, placement = workload_for(target, context), target.placement
    work = work_for(options, target, workload, stored_or_probed(placement.device, store))
    default = asdict(target.backend.default_config(placement))
    with replace(work, make_runner=make_runner).executor(target) as executor:
        [trial] = executor.try_batch([tuning.config])
        if (last := executor.check(tuning.config) if trial.tokens_per_s else trial).outcome != "ok":
            return f"its trial ended as {last.outcome} ({last.detail})"
        assert trial.tokens_per_s
        [of_default] = [trial] if default == tuning.config else executor.try_batch([default])  # a rollback needs it
    return replace(
        tuning,
        context=workload.context,
        tokens_per_s=trial.tokens_per_s,
        default_tokens_per_s=of_default.tokens_per_s,
        driver=placement.device.driver,
        devices=tuple(device.uuid for device in placement.devices),
        layers=options.layers,
    )
