"""Decides what a host takes from its fleet. Nothing here touches a device or a file.

The newest measurement of a key wins, so all hosts end with one config. The newest decision of an operator wins too,
whether it was made for the fleet or on this host. Whatever comes from the fleet is stored as an import.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from kogtune.daemon.due_jobs import DeploymentState, Job
from kogtune.db.lookup import pins
from kogtune.db.records import Key, Tuning
from kogtune.fleet.shared_folder import FleetPin

_DECISIONS = "pin", "rollback", "release"


def identity(tuning: Tuning) -> object:
    """Return what is equal for a search's winner on every host that has taken it."""
    return tuning.key, tuning.measured_at, frozenset(tuning.config.items())


def with_offer(job: Job, shared: Iterable[Tuning], fleet_pins: Sequence[FleetPin], refused: Collection[object]) -> Job:
    """Return the job as a check of a tuning that the fleet offers, or unchanged if there is none to take."""
    if not (state := job.deployment_state):
        return job
    pin = _pin_in_force(state, fleet_pins)
    if pin and pin.tuning.pinned and not _obeys(state, pin):
        offers, reason = [pin.tuning.with_origin("import", pinned=True)], "the fleet has pinned another config"
    elif state.tuning and pins([state.tuning], state.key):
        return job
    else:
        offers = [tuning.with_origin("import") for tuning in shared if _is_newer(tuning, state, pin)]
        reason = "another host has a newer tuning"
    offer = max((it for it in offers if identity(it) not in refused), key=lambda it: it.measured_at, default=None)
    return replace(job, trigger="shared", reason=reason, offer=offer) if offer else job


def rows_for_pin(state: DeploymentState, fleet_pins: Sequence[FleetPin]) -> list[Tuning]:
    """Return the rows to store for a fleet's pin that needs no device: a release, or a config that was checked here."""
    if not (pin := _pin_in_force(state, fleet_pins)) or _obeys(state, pin):
        return []
    if not pin.tuning.pinned:
        return _released(held_pins(state))
    stored = (dated.record for dated in state.history)
    checked = next((it for it in stored if (it.key, it.config) == (pin.tuning.key, pin.tuning.config)), None)
    return rows_for_offer(state, checked.with_origin("import", pinned=True)) if checked else []


def rows_for_offer(state: DeploymentState, taken: Tuning) -> list[Tuning]:
    """Return the rows that put a checked tuning in use. A pin replaces those of other kernel versions too."""
    return [*_released([held for held in held_pins(state) if held.key != taken.key]), taken]


def _is_newer(tuning: Tuning, state: DeploymentState, pin: FleetPin | None) -> bool:
    """A tuning from before an operator's last decision doesn't count, as it may be the one that was rolled back."""
    own = state.tuning
    if tuning.key != state.key or (own and own.key == state.key and own.measured_at >= tuning.measured_at):
        return False
    if pin:
        return tuning.measured_at > pin.written_at or tuning.config == pin.tuning.config
    return tuning.measured_at > _decided_at(state)


def _pin_in_force(state: DeploymentState, fleet_pins: Sequence[FleetPin]) -> FleetPin | None:
    """Return the fleet's pin or release of this key, unless an operator has decided otherwise here since."""
    own = (pin for pin in fleet_pins if pin.tuning.key.without_kernel() == state.key.without_kernel())
    return next((pin for pin in own if pin.written_at > _decided_at(state)), None)


def _obeys(state: DeploymentState, pin: FleetPin) -> bool:
    return [held.config for held in held_pins(state)[:1]] == ([pin.tuning.config] if pin.tuning.pinned else [])


def held_pins(state: DeploymentState) -> list[Tuning]:
    """Return the pinned tuning of each kernel version, newest first."""
    latest: dict[Key, Tuning] = {}
    for dated in state.history:
        latest.setdefault(dated.record.key, dated.record)
    return pins(latest.values(), state.key)


def _released(held: Sequence[Tuning]) -> list[Tuning]:
    return [tuning.with_origin("import") for tuning in reversed(held)]


def _decided_at(state: DeploymentState) -> datetime:
    return max((it.recorded_at for it in state.history if it.record.origin in _DECISIONS), default=datetime.min)
