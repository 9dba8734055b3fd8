"""Builds a reply for `Engine` and `kogtune generate`, which may end at a stop string or have its thoughts set apart."""

from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import replace

from kogtune.engine.errors import KogtuneError
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reply import Reply, ReplyBuilder
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.sequence import RunInfo, Token
from kogtune.engine.text.fragments import Fragment, visible_text
from kogtune.engine.text.stops import StopScanner
from kogtune.engine.text.thought_parser import thought_parser


def stop_strings(stop: str | Collection[str] | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, Collection) or not all(isinstance(it, str) for it in stops):
        raise KogtuneError(f"stop must be a string or a list of strings, not {stop!r:.80}")
    return tuple(stops)


def reply_builder(core: EngineCore, request: Request, stop: Collection[str]) -> ReplyBuilder:
    return ReplyReader(core, request, stop) if stop or request.split_thoughts else ReplyBuilder(core, request)


class ReplyReader(ReplyBuilder):
    """Cuts the text at a stop string, and aborts the request there. Any `split_thoughts` are left out of the text."""

    def __init__(self, core: EngineCore, request: Request, stop: Collection[str]) -> None:
        super().__init__(core, request)
        self._special_tokens = core.target.tokenizer.special_tokens | request.sampler.end_tokens
        self._stops = StopScanner(stop)
        self._thoughts = thought_parser(request.split_thoughts, splits=True) if request.split_thoughts else None
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def push(self, token: Token) -> str:
        if self.finish_reason:  # the scheduler ran on past a stop string
            return ""
        fragments = [Fragment(super().push(token))]
        if token.id in self._special_tokens:
            fragments.append(Fragment(self._core.target.tokenizer.spell([token.id]), is_special=True))
        passed = [it for fragment in self._answer(fragments) for it in self._stops.push(fragment)]
        if self._stops.has_stopped:
            self.finish_reason = "stop"
            self._core.scheduler.abort(self._request)
        elif self.finish_reason:
            passed += self._stops.flush()
        self._text.append(piece := visible_text(passed))
        return piece

    def build(self, run: Future[RunInfo]) -> Reply:
        return replace(super().build(run), text="".join(self._text), reasoning="".join(self._reasoning) or None)

    def _answer(self, fragments: list[Fragment]) -> list[Fragment]:
        if self._thoughts is None:
            return fragments
        parts = [*map(self._thoughts.push, fragments), *([self._thoughts.finish()] if self.finish_reason else [])]
        self._reasoning += [thought for thought, _ in parts]
        return [fragment for _, answer in parts for fragment in answer]
