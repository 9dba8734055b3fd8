"""On PYTHONPATH, this gives workers a CPU that is slow at bfloat16, so that a search has a sure gain to find."""

import sys
import time

if "kogtune.engine.worker" in sys.orig_argv:
    from kogtune.engine.backends.torch_backend import TorchBackend

    def step(backend, *arguments, usual=TorchBackend._step):
        time.sleep(0.02 * (backend.config.compute_dtype == "bfloat16"))
        return usual(backend, *arguments)

    TorchBackend._step = step
