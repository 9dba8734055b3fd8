"""Reads the trials that ship with kogtune: grids of configs that were timed on a GPU, one file for each shape."""

import json
from functools import cache
from pathlib import Path

from kogtune.db.records import Key, Trial

FOLDER = Path(__file__).with_name("grids")


def read_grid(path: Path) -> tuple[Key, list[Trial]]:
    """Return a grid's key and trials. A row has the values that differ from `config`, and then the tokens/s."""
    grid = json.loads(path.read_bytes())
    trials = [
        Trial(grid["config"] | dict(zip(grid["columns"], values, strict=True)), grid["context"], "ok", tokens_per_s)
        for *values, tokens_per_s in grid["rows"]
    ]
    return Key(**grid["key"]), trials


@cache
def shipped_trials() -> dict[Key, list[Trial]]:
    return dict(map(read_grid, sorted(FOLDER.glob("*.json"))))
