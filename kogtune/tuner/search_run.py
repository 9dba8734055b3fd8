"""Runs a search on a pool, stores each trial, and names the finalists."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial

from kogtune.db.records import Parameters, Trial
from kogtune.db.store import Store
from kogtune.engine.loader.target import Target
from kogtune.probing import stored_or_probed, stored_or_probed_links
from kogtune.tuner.budget import Budget
from kogtune.tuner.executor import SEARCH_RUNS
from kogtune.tuner.experience import experience_for
from kogtune.tuner.multi_gpu import LinkMatrix
from kogtune.tuner.pool import Pool
from kogtune.tuner.prediction import predicted_speed
from kogtune.tuner.search import Search, config_key
from kogtune.tuner.space import SPACES

_FASTEST_FINALISTS = 3
_MOST_TRIALS, _LEAST_TRIALS = 60, 12  # of a search that stops by itself


class SearchRun:
    """One run's part of the search for a key and context. It starts from its own and similar searches' trials."""

    def __init__(self, target: Target, context: int, store: Store, last_winner_at: datetime | None) -> None:
        placement, self._store, self.key = target.placement, store, target.key(context)
        self.probes = stored_or_probed(placement.device, store)
        link = LinkMatrix(stored_or_probed_links(placement.distinct_devices, store)).worst_link(placement.devices)
        history, self._recent = (
            [trial for trial in store.trials(self.key, after) if trial.context == context]
            for after in (None, last_winner_at)
        )
        self._search = Search(
            SPACES[self.key.backend](placement, self.probes, context, link),
            history,
            experience_for(self.key, context, store),
            partial(predicted_speed, target, self.probes, context),
        )
        self.outcomes: Counter[str] = Counter()  # of this run's trials

    @property
    def tried(self) -> int:
        return self._search.tried

    def run(
        self,
        pool: Pool,
        trials: int | None,
        budget: Budget,
        is_daemon: bool,
        progress: Callable[[int, int, float | None], None],
    ) -> None:
        """Try `trials` configs, or if that is None, stop when no gain is likely. See `tune` for `is_daemon`."""
        earlier = len(self._recent) if is_daemon else 0
        count = max((trials or _MOST_TRIALS) - earlier, 0)

        def ask(wanted: int) -> list[Parameters]:
            goes_on = trials or earlier + self.outcomes.total() < _LEAST_TRIALS or self._search.may_gain()
            return self._search.ask(wanted) if goes_on else []

        progress(0, count, None)
        for trial in pool.search(ask, count, lambda: budget.search_left_s(pool.trial_s / SEARCH_RUNS)):
            self.record(trial)
            progress(self.outcomes.total(), count, next((it.tokens_per_s for it in self._search.best_trials(1)), None))

    def record(self, trial: Trial) -> None:
        self._store.add_trial(self.key, trial)
        self._search.tell(trial)
        self._recent.append(trial)
        self.outcomes[trial.outcome] += 1

    def finalists(self, incumbent: Parameters, default: Parameters) -> list[dict[str, bool | int | str]]:
        """Return the distinct configs to confirm, in the order in which a short budget keeps them."""
        fastest = self._search.best_trials(_FASTEST_FINALISTS)
        # If the GPU has slowed down, older trials look unfairly fast. So the best recent trial is a finalist too.
        trials = *fastest[:1], *self._search.best_trials(1, among=self._recent), *fastest[1:]
        configs = incumbent, default, *(trial.config for trial in trials)
        return list({config_key(config): dict(config) for config in configs}.values())
