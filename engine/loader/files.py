"""Finds a checkpoint's files in a folder, or downloads them from the Hugging Face Hub."""

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from kogtune.engine.errors import KogtuneError, first_line

log = logging.getLogger("kogtune")

# The configs, the shard index, and the tokenizer's and chat templates' files. A checkpoint's Python is never fetched.
SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "additional_chat_templates/*.jinja"]
_NESTED_FILES = ["*/*.json", "*/*.model"]  # excluded, because a `*` in the Hub's patterns matches slashes too
_HUB_ID = re.compile(r"\w[\w.-]{,95}(/\w[\w.-]{,95})?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]{,199}(/\w[\w.+-]{,199}){,7}")


class ModelFiles:
    """A checkpoint's local folder. For a Hub id, the small files are downloaded at once, and the weights on demand."""

    def __init__(self, name: str, prefer_cache: bool = False, revision: str | None = None) -> None:
        """With `prefer_cache`, use a cached revision if there is one, and download only the files that it lacks."""
        self.name, self._revision = name, revision
        self.folder = Path(os.path.expanduser(name))
        self._on_hub = not (name and os.path.isdir(self.folder))
        if self._on_hub:
            if os.path.isfile(self.folder):
                raise KogtuneError(f"{name} is a file; name the folder that holds config.json")
            if not _HUB_ID.fullmatch(name):
                raise KogtuneError(f"{name!r} is not a folder, a Hugging Face id or a shape:NAME")
            if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
                raise KogtuneError(f"the revision {revision!r:.80} is not a branch, a tag or a commit")
            cached = self._cached_folder() if prefer_cache else None
            if cached and any(cached.glob("model.safetensors*")):  # the weights, or their index
                self.folder = cached
            else:
                self.folder = self._download_small_files(cached)
        else:
            refuse_revision(name, revision)

    def missing(self, names: Sequence[str]) -> list[str]:
        """Download any absent files from the commit that the config came from, and return those still missing."""
        absent = [name for name in names if not os.path.exists(self.folder / name)]
        if self._on_hub and absent:
            try:
                self._download(list(map(glob.escape, absent)), [], self.folder.name, quiet=False)
            except Exception as error:  # huggingface_hub, httpx and the disk each raise their own errors
                raise KogtuneError(f"can't download {absent[0]} of {self.name} ({first_line(error)})") from error
        return [name for name in absent if not os.path.exists(self.folder / name)]

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Return the JSON object in a file, or None if there is no such file."""
        path = self.folder / name
        try:
            # Given bytes, json handles BOMs and UTF-16.
            content = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            raise KogtuneError(f"can't read {path} as JSON: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise KogtuneError(f"{path} must hold a JSON object")
        return content

    def _cached_folder(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self.name, "config.json", revision=self._revision)
        except (OSError, ValueError):  # the download that follows will report the problem
            return None
        return Path(config).parent if isinstance(config, str) else None

    def _download_small_files(self, cached: Path | None) -> Path:
        try:
            return self._download(SMALL_FILES, _NESTED_FILES, cached.name if cached else self._revision, quiet=True)
        except Exception as error:  # huggingface_hub, httpx and the disk each raise their own errors
            # Offline, huggingface_hub refuses a snapshot that lacks any matching file. Other tools fetch only the files
            # that they need, so such a snapshot is often usable.
            if partial := cached or getattr(error, "snapshot_path", None):
                log.warning("Using the files of %s that are cached (%s).", self.name, first_line(error))
                return Path(partial)
            wanted = "it" if self._revision is None else f"its revision {self._revision}"
            raise KogtuneError(
                f"{self.name} is not a folder, and the Hugging Face Hub didn't serve {wanted} ({first_line(error)}); "
                "check the name, or run `hf auth login` if it is gated"
            ) from error

    def _download(self, wanted: list[str], ignored: list[str], commit: str | None, quiet: bool) -> Path:
        # huggingface_hub is slow to import, and a local folder or a shape doesn't need it.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(self.name, revision=commit, allow_patterns=wanted, ignore_patterns=ignored))


def refuse_revision(name: str, revision: str | None) -> None:
    """Raise if a model that isn't from the Hub is given a revision, which would seem to pin its weights."""
    if revision is not None:
        raise KogtuneError(f"{name} is not a Hugging Face id, so it has no revisions; leave out --revision")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and raise if a key has two different values. A null yields to any other value.

    A key pasted into a config may repeat one further down, and json would silently keep the last.
    """
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.get(key) is None:
            fields[key] = value
        elif value not in (None, fields[key]):
            raise ValueError(f"it has two values for {key:.80}; keep one")
    return fields
