"""A fake trial runner for worker processes. It doesn't import torch, so each new worker starts quickly."""

import os
import signal
import time

from kogtune.db.records import Trial


def misbehaving():
    """Return a runner that fails in the way that `config["does"]` names. A success reports the worker's process id."""

    def run(config, runs):
        match config["does"]:
            case "raise":
                raise RuntimeError("CUDA error: an illegal memory access\nwith advice below")
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "hang":
                time.sleep(3600)
            case "wrong":
                return Trial(config, 8, "wrong", detail="off")
        return Trial(config, 8, "ok", 1.0, str(os.getpid()))

    return run
