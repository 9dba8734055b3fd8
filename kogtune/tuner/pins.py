"""Stops the tuner from replacing a pinned config, and tells the operator how to release the pin."""

import logging
import os
import shlex

from kogtune.db.lookup import pins
from kogtune.db.records import context_range
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.target import Options, Target

log = logging.getLogger("kogtune")


def refuse_if_pinned(store: Store, target: Target, context: int) -> None:
    """Raise if a pin is in force. One that can't run here isn't, as engines skip it too."""
    key = target.key(context)
    if any(
        target.backend.is_legal(pin.config, target.placement) for pin in pins(store.current_tunings(key.model), key)
    ):
        command = release_command(target.options, store, context)
        raise KogtuneError(f"the model's config for {key.scope} is pinned; run `{command}`")


def warn_of_illegal_pins(store: Store, target: Target, context: int) -> None:
    """Name each pin that `refuse_if_pinned` has let pass."""
    key = target.key(context)
    for pin in pins(store.current_tunings(key.model), key):
        config = " ".join(f"{name}={value}" for name, value in pin.config.items())
        log.warning("The pinned config can't run here, so this search's winner takes its place: %s.", config)


def release_command(options: Options, store: Store, context: int, share: str | None = None) -> str:
    """Return the `kogtune pin --release` command for this model, with every option needed to find the pin."""
    devices = options.devices if isinstance(options.devices, str | None) else ",".join(map(str, options.devices))
    flags = {
        "--device": options.device,
        "--devices": devices,
        "--backend": options.backend,
        "--dtype": options.dtype,
        "--quantize": options.quantize,
        "--revision": options.revision,
        "--max-batch": options.max_batch if options.max_batch > 1 else None,
        "--context": None if options.max_batch > 1 or context_range(context) == context_range(1) else context,
        "--share": share,
        "--db": None if store.path == Store().path else store.path,
    }
    given = (str(word) for flag, value in flags.items() if value is not None for word in (flag, value))
    return shlex.join(["kogtune", "pin", os.fspath(options.model), "--release", *given])
