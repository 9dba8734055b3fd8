"""The config that an engine uses in each context range. Whatever state the store is in, there is one."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from kogtune.db.lookup import Match, Source, find
from kogtune.db.records import StoreError, Tuning
from kogtune.db.store import Store
from kogtune.engine.target import Target


@dataclass(frozen=True)
class Choice:
    config: Any  # of the backend's `config_type`
    source: Source
    reason: str


class Tunings:
    """A model's stored tunings, read once."""

    def __init__(self, target: Target, store: Store) -> None:
        self._target = target
        self._stored: list[Tuning] = []
        self._fault = None
        try:
            self._stored = store.current_tunings(target.placement.spec.key)
            if not self._stored and not store.exists():
                self._fault = f"there is no store at {store.path} yet; `kogtune tune` makes one"
        except StoreError as error:
            self._fault = str(error)

    def choose(self, context: int) -> Choice:
        backend, placement = self._target.backend, self._target.placement
        if self._fault:
            match = Match("default", self._fault)
        else:
            objection = partial(backend.objection, placement=placement)
            match = find(self._stored, self._target.key(context), placement.device.driver, objection)
        config = backend.config_type(**match.tuning.config) if match.tuning else backend.default_config(placement)
        return Choice(config, match.source, match.reason)
