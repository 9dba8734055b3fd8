"""What to tell an operator whose pin is in the way."""

import os
import shlex

from kogtune.db.records import context_range
from kogtune.db.store import Store
from kogtune.engine.loader.target import Options


def release_command(options: Options, store: Store, context: int) -> str:
    """The command that releases a pin, with every option that it needs to find it."""
    devices = options.devices if isinstance(options.devices, str | None) else ",".join(map(str, options.devices))
    flags = {
        "--device": options.device,
        "--devices": devices,
        "--backend": options.backend,
        "--dtype": options.dtype,
        "--context": None if context_range(context) == context_range(1) else context,
        "--db": None if store.path == Store().path else store.path,
    }
    given = (str(word) for flag, value in flags.items() if value is not None for word in (flag, value))
    return shlex.join(["kogtune", "pin", os.fspath(options.model), "--release", *given])
