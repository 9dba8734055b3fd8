"""Compiles prefill's kernels for a card that the host doesn't have."""

from types import SimpleNamespace

import triton

from kogtune.kernels.vendor import Machine


def compiling_for(architecture, monkeypatch):
    """Return a list that collects each kernel as Triton specialises it for its real arguments. None is launched."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: Machine(architecture).target,
    )
    compiled, run = [], triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *values, **named: compiled.append(run(*values, **named | {"warmup": True}))
    )
    return compiled
