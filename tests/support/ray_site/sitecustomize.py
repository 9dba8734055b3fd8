"""When on the PYTHONPATH of Ray's processes, gives a node the fault that its environment names."""

import os
import sys
import time
from pathlib import Path

sys.modules["amdsmi"] = None  # the tests install it without ROCm, and Ray then fails as it is imported

if "HANG_IN_TRIAL" in os.environ and "kogtune.engine.worker" in sys.orig_argv:
    from kogtune.tuner.trial import TrialRunner

    def hang(*_):
        Path(os.environ["HANG_IN_TRIAL"]).touch()
        time.sleep(3600)

    TrialRunner.__call__ = hang

if "OTHER_KERNEL" in os.environ and any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from kogtune.engine.backends.torch_backend import TorchBackend

    TorchBackend.version = staticmethod(lambda: "another")
