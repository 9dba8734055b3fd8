"""A stand-in that a worker process can import."""

import torch

from kogtune.tuner.trial import TrialRunner


class SabotagedRig(TrialRunner):
    """The real trial, with a config that can first do harm."""

    def __call__(self, parameters, runs):
        parameters = dict(parameters)
        match parameters.pop("does", None):
            case "overwrite":
                self._backend._model.ranks[0].weights.down.padded.zero_()
            case "poison":
                torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
        return super().__call__(parameters, runs)
