"""An engine's backend and devices, and its config in each context range. No state of the store leaves it without."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kogtune.db.lookup import Match, Source, find
from kogtune.db.records import StoreError, Tuning
from kogtune.db.store import Store
from kogtune.engine.target import Target, device_counts


@dataclass(frozen=True)
class Choice:
    config: Any  # of the backend's `config_type`
    source: Source
    reason: str


class Tunings:
    """A model's stored tunings, read once. `target` has the backend and devices that they favour."""

    def __init__(self, target: Target, store: Store) -> None:
        self._stored: list[Tuning] = []
        self._fault = None
        try:
            self._stored = store.current_tunings(target.placement.spec.key)
            if not self._stored and not store.exists():
                self._fault = f"there is no store at {store.path} yet; `kogtune tune` makes one"
        except StoreError as error:
            self._fault = str(error)
        self.target = self._fastest(target)

    def choose(self, context: int) -> Choice:
        backend, match = self.target.backend, self._match(self.target, context)
        if match.tuning:
            return Choice(backend.config_type(**match.tuning.config), match.source, match.reason)
        return Choice(backend.default_config(self.target.placement), match.source, match.reason)

    def _fastest(self, target: Target) -> Target:
        """Speeds compare only if they were measured here and at one context. The shortest such context decides."""
        rivals = [replace(it, backend=backend) for it in self._placed(target) for backend in it.candidates]
        for context in sorted({tuning.context for tuning in self._stored}):
            speeds = [
                (match.tuning.key, match.tuning.tokens_per_s, rival)
                for rival in rivals
                if (match := self._match(rival, context)).source == "tuned"
                and match.tuning
                and match.tuning.context == context
            ]
            if len({key for key, _, _ in speeds}) > 1:
                return max(speeds, key=lambda timed: timed[1])[2]
        usual = (rival for rival in rivals if rival.backend is target.backend)
        return next((rival for rival in usual if self._match(rival, 1).tuning), target)

    def _placed(self, target: Target) -> Iterator[Target]:
        """If the devices are open: on those that tunings were made on, and then on the first few of the pool."""
        if not target.pool:
            yield target
            return
        by_uuid = {device.uuid: device for device in target.pool}
        stored = (tuning.devices for tuning in self._stored if len(tuning.devices) == len(set(tuning.devices)))
        choices = [tuple(by_uuid[uuid] for uuid in uuids) for uuids in stored if uuids and by_uuid.keys() >= set(uuids)]
        choices += [target.pool[:count] for count in device_counts(target.placement.spec, target.pool)]
        yield from filter(None, map(target.moved_to, dict.fromkeys(choices)))

    def _match(self, target: Target, context: int) -> Match:
        if self._fault:
            return Match("default", self._fault)
        objection = partial(target.backend.objection, placement=target.placement)
        return find(self._stored, target.key(context), target.placement.device.driver, objection)
