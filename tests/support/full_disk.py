"""Simulates a full disk in this process."""

import resource
import signal
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def full_disk(file_bytes):
    """Make any write past `file_bytes` of a file fail."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # once a test has compiled a kernel, LLVM's handler would kill us
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with patch("sys.dont_write_bytecode", True):  # under the limit, Python would leave truncated .pyc files
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
