"""A trial runner that damages its own process. It is in a module so that workers can import it."""

import torch

from kogtune.tuner.trial import TrialRunner


class SabotagedTrialRunner(TrialRunner):
    """Runs the real trial, after overwriting weights or breaking the CUDA context if the config's `does` says so."""

    def __call__(self, parameters, runs):
        parameters = dict(parameters)
        match parameters.pop("does", None):
            case "overwrite":
                self._backend._model.ranks[0].weights.projections[-2].stack.zero_()
            case "poison":
                torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
        return super().__call__(parameters, runs)
