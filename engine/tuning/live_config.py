"""Keeps a loaded backend on the best config for each request's context length."""

import logging
from typing import Any

from kogtune.db.lookup import Source
from kogtune.engine.backends.base import Backend
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.tuning.selection import Choice, Tunings

log = logging.getLogger("kogtune")


class LiveConfig:
    """Tracks the backend's config. Only the scheduler's thread may call `apply` and `update`, which change it."""

    def __init__(self, backend: Backend[Any], tunings: Tunings) -> None:
        self._backend, self._tunings = backend, tunings
        self._context = 1  # the latest request's context length
        self._failed: set[object] = set()  # configs that didn't load
        self.in_use = tunings.choose(self._context)
        backend.configure(self.in_use.config)

    def source(self, context: int) -> Source:
        """Return where the config for this context length would come from."""
        return self._choose(self._tunings, context).source

    def apply(self, context: int) -> Choice:
        """Load the config for this context length. If it fails to load, warn and keep the one in use."""
        self._context = context
        return self._load(self._tunings)

    def would_change(self, tunings: Tunings) -> bool:
        """Return whether these tunings give the latest request's context length another config."""
        return bool(tunings.choose(self._context).config != self.in_use.config)

    def update(self, tunings: Tunings) -> None:
        """Switch to new tunings. A changed config is loaded now, so that no request waits for it."""
        self._failed = set()
        if self.would_change(tunings):
            self._load(tunings)
        self._tunings = tunings

    def _load(self, tunings: Tunings) -> Choice:
        choice = self._choose(tunings, self._context)
        try:
            self._backend.configure(choice.config)
        except (KogtuneError, RuntimeError) as error:
            if choice.config == self.in_use.config:
                raise
            log.warning("Keeping the config in use, as the new one failed: %s.", first_line(error))
            self._failed.add(choice.config)
            return self._load(tunings)
        self.in_use = choice
        return choice

    def _choose(self, tunings: Tunings, context: int) -> Choice:
        if (choice := tunings.choose(context)).config not in self._failed:
            return choice
        source: Source = "default" if self.in_use.source == "default" else "nearest"
        return Choice(self.in_use.config, source, "the stored config failed to load")
