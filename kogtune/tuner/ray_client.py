"""Joins or starts a Ray cluster, and turns Ray's errors into kogtune's."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line

LOCAL = "local"
_CONNECT_TIMEOUT_S = 10
_LOCAL_STORE_BYTES = 100 << 20  # of Ray's object store, through which only configs and results pass


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Join the cluster at `address`, or start one on this host if that is "local"."""
    with _as_failure_to_join(address):
        _require_reachable(address)
    with ExitStack() as undo:
        settings, own_home = {}, {}
        if address == LOCAL:
            variables = undo.enter_context(environment_for_own_cluster())
            own_home = {"HOME": variables.pop("HOME")}  # only for Ray's services; the caches are in the real one
            undo.enter_context(_environment(variables))
            workers = {"env_vars": {"HOME": str(Path.home())}}
            settings = {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES, "runtime_env": workers}
        undo.callback((ray := import_ray()).shutdown)
        with _as_failure_to_join(address), _environment(own_home):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)
        yield


@contextmanager
def environment_for_own_cluster() -> Iterator[dict[str, str]]:
    """Yield the variables under which Ray listens only on loopback, wants a token, and contacts no other host.

    Ray's head asks cloud metadata services where it runs even with usage statistics off, unless its home folder has a
    bootstrap config.
    """
    with TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is the switch for loopback
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _as_failure_to_join(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray, gRPC and sockets each raise their own errors
        raise KogtuneError(f"can't join the Ray cluster {address!r:.80} ({first_line(error)})") from None


def _require_reachable(address: str) -> None:
    """Raise OSError unless something listens at a HOST:PORT. Ray would retry for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address not in (LOCAL, "auto"):
        if not (host and port.isdecimal() and int(port) < 1 << 16):
            raise ValueError(f"write HOST:PORT, auto or {LOCAL}")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()


def wait_for(call: Any) -> Any:
    """Wait for an actor's call. Raise KogtuneError if it failed, or if the actor or its node died."""
    ray = import_ray()
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise KogtuneError(first_line(error.cause)) from None
    except ray.exceptions.RayError as error:
        raise KogtuneError(f"the worker was lost ({first_line(error)})") from None


def import_ray() -> Any:
    """Import Ray late. It is optional, and it reads its environment as it is imported."""
    try:
        import ray
    except ImportError:
        raise KogtuneError("--cluster needs Ray; install kogtune[ray] here and on every node") from None
    except KeyError as error:  # from amdsmi, which Ray imports if it is installed
        raise KogtuneError(f"Ray can't be imported, as {error} is missing; install ROCm or remove amdsmi") from None
    return ray
