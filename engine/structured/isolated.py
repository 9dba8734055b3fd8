"""Works on a user's schema or grammar in a child process, which is stopped if it takes too long or too much memory.

llguidance can't be interrupted, and a deeply recursive grammar overflows its stack, which would end the process. The
child imports neither torch nor numpy, so it starts in a fraction of a second.
"""

import os
import resource
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kogtune.engine.errors import ConstraintError
from kogtune.engine.worker import Crashed, Hung, Worker

TIME_LIMIT_S = 2.0

_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any of the parent's threads has, so a grammar that passes here is safe there
_MAX_IDLE = 2

Job = Callable[[], str]

# Each job takes a worker for itself, so that a slow one never makes another wait.
_idle: deque[Worker[[Job], str | ConstraintError]] = deque()
os.register_at_fork(after_in_child=_idle.clear)


def run_isolated(job: Job, name: str) -> str:
    """Return the result of a job that can be pickled, or raise its `ConstraintError`. `name` is what it works on."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = Worker(_set_up)
    try:
        result = worker.call(TIME_LIMIT_S, job)
    except Hung:
        raise ConstraintError(f"the {name} takes more than {TIME_LIMIT_S:g} s to compile; simplify it") from None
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


def _set_up() -> Callable[[Job], str | ConstraintError]:
    """Limit the child, and return the function that runs its jobs."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    threading.stack_size(_STACK_BYTES)
    thread = ThreadPoolExecutor(1)

    def work(job: Job) -> str | ConstraintError:
        try:
            return thread.submit(job).result()
        except ConstraintError as error:
            return error

    return work
