"""Made-up tunings and hosts' reports, for tests of a fleet."""

from dataclasses import replace
from datetime import datetime, timedelta

from kogtune.db.records import Key, Tuning
from kogtune.fleet.shared_folder import Card, HostReport, Served

KEY = Key("sm_90", "an H100", "a model", "bfloat16", "1k", "hopper", "a kernel")


def at(minute):
    return datetime(2026, 1, 1) + timedelta(minutes=minute)


def tuning(warps, minute, **changes):
    return replace(Tuning(KEY, {"warps": warps}, 160, 100.0, 90.0, "580", "it", measured_at=at(minute)), **changes)


def report(name, tuning=None, gb_per_s=None, hardware=KEY.hardware, claim=None):
    card = Card(address="cuda:0", name="H100", uuid=name, hardware=hardware, driver="580", read_gb_per_s=gb_per_s)
    served = {"model": "it", "setup": "hopper", "devices": "cuda:0", "kernel": KEY.kernel, "state": "ok"}
    models = [Served(**served, config_source="tuned" if tuning else "default", tuning=tuning)]
    state = {"version": "1", "running": True, "follows": False, "written_at": at(0)}
    return HostReport(id=name, host=name, cards=[card], models=models, claim=claim, **state)
