"""Calls llguidance's native compiler, and words its errors. The child of `isolated.py` imports this, so it is light."""

import re
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kogtune.engine.structured.vocabulary import Vocabulary

# The steps that one mask may take. Past them the matcher fails, and so does its request.
_LIMITS = LLParserLimits(step_lexer_fuel=200_000, step_max_items=50_000, verbose_errors=False)
# Otherwise llguidance calls back into Python for the usual tokens of any text that the grammar forces.
_NO_FORCING = '%llguidance {"no_forcing": true}'

_MAX_MESSAGE = 300
_EXCERPT = re.compile(r"\s*(\d*\s*\||\^+\s*$|while processing|$)")
_POSITION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_REWORDED = {
    "oneOf constraints": "the branches of a 'oneOf' may overlap; use 'anyOf', or give each its own constant property",
    "NoExtension": "no token can come next",
    "too many expressions": "a pattern in it is too complex to match quickly",
}

_special_tokens_index = lru_cache(maxsize=4)(Vocabulary.index)


def new_matcher(lark: str, index: LLTokenizer) -> LLMatcher:
    """Compile a grammar, without holding the GIL. A bad grammar gives a matcher that has an error."""
    return LLMatcher(index, LLMatcher.grammar_from_lark(f"{lark}\n{_NO_FORCING}"), log_level=0, limits=_LIMITS)


def find_problem(lark: str, vocabulary: Vocabulary) -> str:
    """Return why a grammar can't be used, or nothing. A warning counts, because it says that a rule was loosened."""
    matcher = new_matcher(lark, _special_tokens_index(vocabulary))
    return explained(matcher.get_error() or "\n".join(matcher.get_grammar_warnings()))


def explained(error: str) -> str:
    """Return llguidance's error as one short line, without its excerpt of the grammar."""
    if reworded := next((words for sign, words in _REWORDED.items() if sign in error), None):
        return reworded
    lines = (line for line in error.replace("<non-verbose/>", "").splitlines() if not _EXCERPT.match(line))
    text, half = _POSITION.sub("", " ".join(word for line in lines for word in line.split())), _MAX_MESSAGE // 2
    return text if len(text) <= _MAX_MESSAGE else f"{text[:half]} ... {text[-half:]}"
