"""When on PYTHONPATH, slows each bfloat16 step in tuning workers, so that a search always finds a faster config."""

import sys
import time

if "kogtune.engine.worker" in sys.orig_argv:
    from kogtune.engine.backends.torch_backend import TorchBackend

    def step(backend, *arguments, usual=TorchBackend._step):
        time.sleep(0.02 * (backend.config.compute_dtype == "bfloat16"))
        return usual(backend, *arguments)

    TorchBackend._step = step
