"""An engine's backend, and its config in each context range. Whatever state the store is in, there is one."""

from dataclasses import dataclass, replace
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
    """A model's stored tunings, read once. `target` has the backend that they favour."""

    def __init__(self, target: Target, store: Store) -> None:
        self._stored: list[Tuning] = []
        self._fault = None
        try:
            self._stored = store.current_tunings(target.placement.spec.key)
            if not self._stored and not store.exists():
                self._fault = f"there is no store at {store.path} yet; `kogtune tune` makes one"
        except StoreError as error:
            self._fault = str(error)
        self.target = self._with_fastest_backend(target)

    def choose(self, context: int) -> Choice:
        backend, match = self.target.backend, self._match(self.target, context)
        if match.tuning:
            return Choice(backend.config_type(**match.tuning.config), match.source, match.reason)
        return Choice(backend.default_config(self.target.placement), match.source, match.reason)

    def _with_fastest_backend(self, target: Target) -> Target:
        """Speeds compare only if they were measured here and at one context. The shortest such context decides."""
        rivals = {backend.name: replace(target, backend=backend) for backend in target.candidates}
        for context in sorted({tuning.context for tuning in self._stored}):
            matches = (self._match(rival, context) for rival in rivals.values())
            tuned = [m.tuning for m in matches if m.source == "tuned" and m.tuning and m.tuning.context == context]
            if len(tuned) > 1:
                return rivals[max(tuned, key=lambda tuning: tuning.tokens_per_s).key.backend]
        return target

    def _match(self, target: Target, context: int) -> Match:
        if self._fault:
            return Match("default", self._fault)
        objection = partial(target.backend.objection, placement=target.placement)
        return find(self._stored, target.key(context), target.placement.device.driver, objection)
