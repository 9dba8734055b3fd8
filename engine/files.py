"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line

_HUB_ID = re.compile(r"\w[\w.-]{,95}(/\w[\w.-]{,95})?", re.ASCII)
# Configs, the index of shards and tokenizer files. Never a checkpoint's Python.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class ModelFiles:
    def __init__(self, name: str, prefer_cache: bool = False) -> None:
        self.name = name
        self.folder = Path(os.path.expanduser(name))
        self._on_hub = not (name and os.path.isdir(self.folder))
        if self._on_hub:
            if os.path.isfile(self.folder):
                raise KogtuneError(f"{name} is a file; name the folder that holds config.json")
            if not _HUB_ID.fullmatch(name):
                raise KogtuneError(f"{name!r} is not a folder, a Hugging Face id or a shape:NAME")
            cached = self._cached() if prefer_cache else None
            self.folder = cached or self._download(_SMALL_FILES, revision=None, quiet=True)

    def fetch(self, names: Iterable[str]) -> None:
        """Download what isn't here yet, from the commit that the config came from."""
        if self._on_hub and (absent := [name for name in names if not (self.folder / name).exists()]):
            self._download(absent, revision=self.folder.name, quiet=False)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())  # given bytes, json reads BOMs and UTF-16
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            raise KogtuneError(f"can't read {path} as JSON: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise KogtuneError(f"{path} must hold a JSON object")
        return content

    def _cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with suppress(OSError, ValueError):  # downloading will say what is wrong
            if isinstance(config := try_to_load_from_cache(self.name, "config.json"), str):
                return Path(config).parent
        return None

    def _download(self, patterns: list[str], revision: str | None, quiet: bool) -> Path:
        # Slow to import, and a folder or a shape doesn't need it.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            with disable_progress_bars() if quiet else nullcontext():
                return Path(
                    snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
                )
        except Exception as error:  # the hub's own errors, httpx's and the disk's
            raise KogtuneError(
                f"{self.name} is not a folder, and the Hugging Face Hub didn't serve it ({first_line(error)}); "
                "check the name, or run `hf auth login` if it is gated"
            ) from error
