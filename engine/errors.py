"""The one error that callers are expected to meet."""


class KogtuneError(Exception):
    """An expected failure. Its message is one line that names the cause and, where there is one, the cure."""


class ContextError(KogtuneError):
    """A request is too long for the context."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
