"""Picks an engine's backend, devices and configs from the tunings. A missing or broken store gives defaults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from kogtune.db.bundle import shipped_tunings
from kogtune.db.lookup import Match, Source, find, tune_command
from kogtune.db.records import StoreError, Tuning
from kogtune.db.store import Store
from kogtune.engine.loader.target import Target
from kogtune.engine.parallel.devices import peer_groups


@dataclass(frozen=True)
class Choice:
    """A config, and where it came from."""

    config: Any  # of the backend's `config_type`
    source: Source
    reason: str
    tuning: Tuning | None = None


class Tunings:
    """A model's stored and shipped tunings, read once. `target` has the backend and devices that they favour."""

    def __init__(self, target: Target, store: Store) -> None:
        model, self.stamp = target.placement.spec.key, store.stamp()
        self._stored: list[Tuning] = []
        self.fault = None  # why the store couldn't be read, if it couldn't
        try:
            self._stored = store.current_tunings(model)
            if not self._stored and not store.exists():
                command = tune_command(target.key(1), target.options.quantize)
                self.fault = f"there is no store at {store.path} yet; `{command}` makes one"
        except StoreError as error:
            self.fault = str(error)
        # Only stored tunings choose devices. A shipped one could put a model on too few GPUs for its context.
        own_build_first = sorted(self._stored, key=lambda tuning: tuning.key.is_batched != (target.tuned_batch > 1))
        self._tuned_on = dict.fromkeys(tuning.devices for tuning in own_build_first if tuning.devices)
        self._stored += (tuning for tuning in shipped_tunings() if tuning.key.model == model)
        self.target = self._favoured(target)

    def choose(self, context: int) -> Choice:
        """Return the config for a request that reaches this context length. A batch has one for all lengths."""
        backend, match = self.target.backend, self._match(self.target, context)
        if match.tuning:
            config, change = backend.within_limits(backend.config_type(**match.tuning.config))
            return Choice(config, match.source, f"{match.reason}; {change}" if change else match.reason, match.tuning)
        return Choice(backend.default_config(self.target.placement), match.source, match.reason)

    def _favoured(self, target: Target) -> Target:
        """Return the target with the backend and devices of a pinned tuning, or else of the fastest tuning.

        Where the tunings for a batch don't decide, an engine that batches follows those for one sequence. So a choice
        of backend or GPUs holds for both kinds of engine, although no config does.
        """
        candidates = [replace(it, backend=backend) for it in self._placed(target) for backend in it.candidates]
        if target.tuned_batch == 1:
            return self._pinned(candidates) or self._fastest(candidates) or self._first_tuned(candidates, target)
        singles = [candidate.with_rows(1) for candidate in candidates]
        if not (chosen := self._pinned(candidates) or self._pinned(singles) or self._fastest(candidates)):
            usual = self._fastest(singles) or self._first_tuned(singles, target)
            # A shipped tuning for a batch must not move the model off the GPUs that this host found fastest.
            chosen = self._first_tuned([it for it in candidates if self._has_stored_tuning(it)], usual)
        return chosen.with_rows(target.placement.max_batch, target.placement.has_drafts)

    def _pinned(self, candidates: Sequence[Target]) -> Target | None:
        """Return the candidate that the newest applicable pin is for."""
        pins = (tuning for tuning in self._stored if tuning.pinned)
        return next((it for pin in pins for it in candidates if self._match(it, pin.context).tuning is pin), None)

    def _fastest(self, candidates: Sequence[Target]) -> Target | None:
        """Return the candidate with the fastest tuning, or None if no two can be compared.

        Speeds are compared only if they were measured on this hardware, on the whole model and at one context length.
        The shortest length with two such tunings decides.
        """
        for context in sorted({tuning.context for tuning in self._stored}):
            matches = ((self._match(candidate, context), candidate) for candidate in candidates)
            tuned = [(it.tuning, candidate) for it, candidate in matches if it.source == "tuned" and it.tuning]
            timed = [
                (tuning, candidate) for tuning, candidate in tuned if (tuning.context, tuning.layers) == (context, None)
            ]
            if len({tuning.key for tuning, _ in timed}) > 1:
                return max(timed, key=lambda pair: pair[0].tokens_per_s)[1]
        return None

    def _first_tuned(self, candidates: Sequence[Target], usual: Target) -> Target:
        """Return the first candidate that has a tuning and the backend of `usual`, or else `usual`."""
        return next((it for it in candidates if it.backend is usual.backend and self._match(it, 1).tuning), usual)

    def _has_stored_tuning(self, target: Target) -> bool:
        tuning = self._match(target, 1).tuning
        return tuning is not None and tuning.origin != "shipped"

    def _placed(self, target: Target) -> Iterator[Target]:
        """Yield the target on each set of devices that is worth comparing.

        With `devices="auto"`, those are each tuning's own devices, or else the first equal-sized group that fits.
        """
        by_uuid = {device.uuid: device for device in target.pool}
        for uuids in self._tuned_on if target.pool else ():
            own = [[by_uuid[uuid] for uuid in uuids]] if len(by_uuid.keys() & set(uuids)) == len(uuids) else []
            groups = chain(own, peer_groups(target.pool, len(uuids)))
            yield from islice(filter(None, map(target.moved_to, groups)), 1)
        yield target

    def _match(self, target: Target, context: int) -> Match:
        objection = partial(target.backend.objection, placement=target.placement)
        driver = target.placement.device.driver
        match = find(self._stored, target.key(context), driver, objection, target.options.quantize)
        return Match("default", self.fault) if self.fault and not match.tuning else match
