"""Stand-ins that a worker process can import."""

import os
import signal
import time

import torch

from kogtune.db.records import Trial
from kogtune.tuner.trial import Rig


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


class SabotagedRig(Rig):
    """The real trial, with a config that can first do harm."""

    def __call__(self, parameters, runs):
        parameters = dict(parameters)
        match parameters.pop("does", None):
            case "overwrite":
                self._backend._model.shards[0].weights.down.padded.zero_()
            case "poison":
                torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
        return super().__call__(parameters, runs)
