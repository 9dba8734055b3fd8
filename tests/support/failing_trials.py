"""A stand-in for a trial, which a worker process can import. It takes no torch, so that each new worker starts fast."""

import os
import signal
import time

from kogtune.db.records import Trial


def misbehaving():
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
