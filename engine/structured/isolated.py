"""Tries a grammar in a child process, where it can be stopped if it takes too long or too much memory.

llguidance can't be interrupted, and a deeply recursive grammar overflows its stack, which would end the process. The
child imports only llguidance, so it starts in a fraction of a second.
"""

import re
import resource
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from threading import stack_size

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance import gbnf_to_lark as gbnf

from kogtune.engine.errors import ConstraintError, first_line
from kogtune.engine.structured.vocabulary import Vocabulary
from kogtune.engine.worker import Crashed, Hung, Worker

TIME_LIMIT_S = 2

_LIMITS = LLParserLimits(verbose_errors=False)
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any of the parent's threads has, so a grammar that passes here is safe there
_MAX_IDLE = 2
_MAX_MESSAGE = 300

Job = Callable[[], str]

# Each job takes a worker for itself, so that a slow grammar never makes another wait.
_idle: deque[Worker[[Job], str | ConstraintError]] = deque()


def new_matcher(lark: str, index: LLTokenizer) -> LLMatcher:
    """Compile a grammar in this process, without the GIL."""
    return LLMatcher(index, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)


def check_compiles(lark: str, name: str, vocabulary: Vocabulary) -> None:
    """Raise unless llguidance compiles this grammar within the limits."""
    if problem := _run(partial(_problem, lark, vocabulary), name):
        raise ConstraintError(f"the {name} can't be used: {problem}")


@lru_cache(maxsize=32)
def gbnf_to_lark(text: str) -> str:
    return _run(partial(_converted, text), "grammar")


def explained(error: str) -> str:
    """Return llguidance's error as one short line, without its excerpt of the grammar."""
    if "oneOf constraints are not supported" in error:
        return "the branches of a 'oneOf' may overlap; use 'anyOf', or give each a different constant property"
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d*\s*\||\^|while processing|$)", line)]
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema:? ?)?", "", " ".join(lines))
    half = _MAX_MESSAGE // 2
    return text if len(text) <= _MAX_MESSAGE else f"{text[:half]} ... {text[-half:]}"


def _run(job: Job, name: str) -> str:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = Worker(_set_up)
    try:
        result = worker.call(TIME_LIMIT_S, job)
    except Hung:
        raise ConstraintError(f"the {name} takes more than {TIME_LIMIT_S} s to compile; simplify it") from None
    except Crashed:
        raise ConstraintError(f"the {name} is too deep or too large to compile; simplify it") from None
    finally:
        if len(_idle) < _MAX_IDLE:
            worker.start()  # replaces a child that was killed
            _idle.append(worker)
        else:
            worker.close()
    if isinstance(result, ConstraintError):
        raise result
    return result


# The rest runs in the child.


def _set_up() -> Callable[[Job], str | ConstraintError]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    stack_size(_STACK_BYTES)
    thread = ThreadPoolExecutor(1)

    def work(job: Job) -> str | ConstraintError:
        try:
            return thread.submit(job).result()
        except ConstraintError as error:
            return error

    return work


_index = lru_cache(maxsize=4)(Vocabulary.index)


def _problem(lark: str, vocabulary: Vocabulary) -> str:
    """Return why the grammar can't be used, or nothing. A warning counts: it says that a rule was loosened."""
    matcher = new_matcher(lark, _index(vocabulary))
    return explained(matcher.get_error() or "\n".join(matcher.get_grammar_warnings()))


def _converted(text: str) -> str:
    try:
        return gbnf.gbnf_to_lark(text)
    except Exception as error:  # the converter raises bare Exceptions
        cause = explained(first_line(error))
        raise ConstraintError(f"the grammar has no Lark rule 'start:', and isn't valid GBNF: {cause}") from None
