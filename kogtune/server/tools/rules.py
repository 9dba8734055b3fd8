"""Collects the Lark rules of a grammar for tool calls, with the pieces that the formats share."""

import json
from collections.abc import Iterable, Mapping

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.constraints import lark_json, lark_marker, lark_text
from kogtune.engine.text.tokenizer import Tokenizer

MAX_FORCED_CALLS = 16  # a model that can't write text may otherwise repeat a call without end
MAX_CHARACTERS = 1 << 20

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"  # bounded, so that a model can't loop on whitespace


class Rules:
    """Each method returns a Lark expression.

    llguidance's lexer is greedy and never backtracks. So where free text may go on, whatever competes with it must be
    one terminal, which ends no sooner than the text is ruled out.
    """

    def __init__(self, tokenizer: Tokenizer, allows_several: bool) -> None:
        self.arguments: dict[str, str] = {}  # for each tool that may be called, the rule for its arguments
        self.allows_several, self._tokenizer = allows_several, tokenizer
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0

    def lark(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def one_of(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def marker(self, marker: str) -> str:
        return lark_marker(self._tokenizer, marker)

    def json(self, schema: object) -> str:
        self._count(json.dumps(schema))
        return self.rule(lark_json(schema))

    def json_call(self) -> str:
        """Match `{"name": ..., "arguments": {...}}` for any of the tools."""
        heads = {name: f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ' for name in self.arguments}
        return self.one_of(f'{lark_text(head)} {self.arguments[name]} "}}"' for name, head in heads.items())

    def json_list(self) -> str:
        return self.rule(f'"[" {GAP} {self.repeated(self.json_call(), f"/, ?/ {GAP}")} {GAP} "]"')

    def repeated(self, call: str, separator: str = GAP) -> str:
        """Match one call, or several if they may be parallel."""
        return f"{call} ({separator} {call}){{0,{MAX_FORCED_CALLS - 1}}}" if self.allows_several else call

    def text_without(self, *markers: str) -> str:
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(lark_text, markers))}) {ANY_TEXT})")

    def after(self, text: str, marker: str) -> str:
        """Match the terminal `text` and then a marker. A parser takes its spelling for the marker, so this does too."""
        spelled = self.terminal(f"{text} {lark_text(marker)}")
        return (
            spelled
            if self.marker(marker) == lark_text(marker)
            else self.rule(f"{spelled} | {text}? {self.marker(marker)}")
        )

    def among_text(self, calls: Mapping[str, str]) -> str:
        """Match free text, in which each of these markers must be followed by its rule."""
        text = self.text_without(*calls)
        call = self.one_of(f"{self.after(text, marker)} {rest}" for marker, rest in calls.items())
        return f"{call}* {text}?" if self.allows_several else f"{call} | {text}?"

    def _define(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._count(body)
            self._names[kind, body] = f"{kind}_{len(self._names)}"
        return self._names[kind, body]

    def _count(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise ConstraintError(f"the grammar for the tools has more than {MAX_CHARACTERS:,} characters")
