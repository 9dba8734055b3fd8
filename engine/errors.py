"""The errors that callers are expected to handle."""


class KogtuneError(Exception):
    """An expected failure. Its message is one line that names the cause and, where there is one, the fix."""


class ContextError(KogtuneError):
    """A request is too long for the context."""


class ConstraintError(KogtuneError):
    """A schema or grammar is invalid, unsupported or past a limit."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
