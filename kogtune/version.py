"""kogtune's own version, for metrics and reports."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version


@cache
def installed_version(package: str = "kogtune") -> str:
    """Return a package's version. kogtune itself may run from a clone that was never installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
