"""The workspace: the buffers through which CTAs exchange activations, and the placement of their copies."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.backends.launcher import Launcher
from kogtune.kernels.common.sync.routes import RouteShape
from kogtune.kernels.hardware import PAGE_WORDS
from kogtune.probes.gpu.locality import aligned
from kogtune.probes.results import Skipped


@dataclass(frozen=True)
class Workspace:
    words: Tensor
    near: Tensor | None = None  # the route table, if there are copies
    far: Tensor | None = None  # a table in which every CTA polls another chiplet's copy, for comparison

    @classmethod
    @torch.inference_mode(False)  # or it could be cleared only in that mode
    def allocate(cls, launcher: Launcher, shape: RouteShape, device: torch.device) -> Self | Skipped:
        """Allocate the buffers with one copy near each chiplet, or return `Skipped` if chiplets cannot be mapped."""
        words = aligned(launcher.empty((shape.workspace_words + PAGE_WORDS,), torch.int32, device).zero_())
        if shape.copies == 1:
            return cls(words)
        if isinstance(found := launcher.map_pages(words), Skipped):
            found = launcher.map_pages(words)  # a second try, in case the timings were disturbed
        if isinstance(found, Skipped):
            return found
        if found.count != shape.copies:
            return Skipped(f"timing shows {found.count} chiplets, not {shape.copies}")
        near, far = (shape.table(found.site_groups, found.homes.tolist(), far) for far in (False, True))
        if near is None:
            return Skipped("too few of the pages are near one of the chiplets")
        return cls(words, *(launcher.place(torch.tensor(table, dtype=torch.int32), device) for table in (near, far)))
