"""Compiles constraints for one model's vocabulary, and keeps the most recent ones."""

import threading
from collections.abc import Collection
from functools import cached_property, lru_cache, partial

from llguidance import LLMatcher, LLTokenizer

from kogtune.engine.errors import ConstraintError
from kogtune.engine.structured.constraints import Constraint
from kogtune.engine.structured.isolated import run_isolated
from kogtune.engine.structured.matcher import CompiledGrammar
from kogtune.engine.structured.native import explained, find_problem, new_matcher
from kogtune.engine.structured.vocabulary import Vocabulary
from kogtune.engine.text.synthetic import SyntheticTokenizer
from kogtune.engine.text.tokenizer import NoTokenizer, Tokenizer

_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Any thread may call it. The vocabulary is indexed on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, end_tokens: Collection[int]) -> None:
        self.tokenizer, self._vocab = tokenizer, vocab
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < vocab)
        self._index: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def warm_up(self) -> None:
        """Do the work of a first constraint now. Part of it holds the GIL, so it would pause running streams.

        A shape skips this, because it is rarely given a constraint and should load quickly.
        """
        if self._obstacle() is None and not isinstance(self.tokenizer, SyntheticTokenizer):
            self._compiled(Constraint.json_object())

    def compile(self, constraint: Constraint, stop_tokens: Collection[int] = ()) -> CompiledGrammar:
        """Return the grammar. It allows the model's end tokens, and `stop_tokens`, only after a complete reply."""
        if obstacle := self._obstacle():
            raise ConstraintError(f"a reply can't be constrained, because {obstacle}")
        own = sorted(set(stop_tokens) - self.end_tokens)
        if (text := next((token for token in own if self._is_text(token)), None)) is not None:
            raise ConstraintError(
                f"stop_token_ids has {text}, which is ordinary text and could cut a constrained reply short; "
                "give only special tokens"
            )
        return CompiledGrammar(self._compiled(constraint), self._indexed(), own)

    def _obstacle(self) -> str | None:
        if isinstance(self.tokenizer, NoTokenizer):
            return "this checkpoint has no tokenizer"
        return None if self.end_tokens else "this checkpoint names no end token; set eos_token_id in its config.json"

    def _is_text(self, token: int) -> bool:
        return bool(self.tokenizer.token_bytes(token)) and not self._indexed().is_special_token(token)

    def _compile(self, constraint: Constraint) -> LLMatcher:
        """Compile it in a child first. A matcher can't be sent between processes, so it is then compiled again."""
        if not (problem := run_isolated(partial(find_problem, constraint.lark, self._vocabulary), constraint.name)):
            matcher = new_matcher(constraint.lark, self._indexed())
            matcher.compute_bitmask()  # finds a grammar that matches nothing, and saves each reply some work
            if not (problem := explained(matcher.get_error())):
                return matcher
        raise ConstraintError(f"the {constraint.name} can't be used: {problem}")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer, self._vocab, self.end_tokens)

    def _indexed(self) -> LLTokenizer:
        with self._indexing:
            if self._index is None:
                self._index = self._vocabulary.index(self.tokenizer)
            return self._index
