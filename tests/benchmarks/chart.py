"""Draws the README's chart from the H200's table in docs/benchmarks.md.

python -m tests.benchmarks.chart
"""

from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"
CHART = DOCS / "speed.svg"
MODELS = {
    ("gpt-oss-20b", "mxfp4"): "gpt-oss-20b, MXFP4",
    ("qwen3-8b", "int4"): "Qwen3 8B, INT4",
    ("gpt-oss-120b", "mxfp4"): "gpt-oss-120b, MXFP4",
    ("qwen3-30b-a3b", "bf16"): "Qwen3-30B-A3B, bf16",
    ("gemma-4-26b-a4b", "bf16"): "Gemma 4 26B-A4B, bf16",
    ("qwen3-8b", "bf16"): "Qwen3 8B, bf16",
    ("qwen3.5-27b", "int4"): "Qwen3.5 27B, INT4",
}
TITLE = "Tokens/s for one request on an H200, with 64 tokens in and 1,024 out"
COLOURS = {"kogtune": "#0b62c4", "vLLM 0.26": "#d9822b", "memory ceiling": "#dde3ea"}
WIDTH, TOP, LEFT, LONGEST_BAR, ROW_HEIGHT, BAR_HEIGHT = 760, 64, 184, 550, 42, 16


class Speeds(NamedTuple):
    ours: float
    vllm: float
    ceiling: float


def read_table():
    """Return the first table of speeds, as a dictionary for each row."""
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    lines = takewhile(bool, page[page.index("| Shape | Weights | Kernel |") :].splitlines())
    header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def charted_speeds():
    work = {"Kernel": "hopper", "Requests": "1", "Tokens in/out": "64/1,024"}
    rows = {(row["Shape"], row["Weights"]): row for row in read_table() if row.items() >= work.items()}
    return {label: _speeds(rows[model]) for model, label in MODELS.items()}


def _speeds(row):
    ours, vllm, percent = (row[name].replace(",", "").rstrip("%") for name in ("Tokens/s", "vLLM", "Of the ceiling"))
    return Speeds(float(ours), float(vllm), float(ours) / float(percent) * 100)


def _bar(x, y, width, series):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{COLOURS[series]}"/>'


def _text(x, y, text, attributes=""):
    return f'<text x="{x:.1f}" y="{y + BAR_HEIGHT - 4}" {attributes}>{text}</text>'


def draw(speeds):
    scale, height = LONGEST_BAR / max(it.ceiling for it in speeds.values()), TOP + len(speeds) * ROW_HEIGHT + 4
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>', _text(12, 10, TITLE, 'font-weight="bold"')]
    for at, series in enumerate(COLOURS):
        parts += _bar(LEFT + 120 * at, 36, BAR_HEIGHT, series), _text(LEFT + 120 * at + 22, 36, series)
    for at, (label, (ours, vllm, ceiling)) in enumerate(speeds.items()):
        y = TOP + at * ROW_HEIGHT
        parts += _text(LEFT - 8, y, label, 'text-anchor="end"'), _bar(LEFT, y, ceiling * scale, "memory ceiling")
        inside = 'text-anchor="end" fill="white" font-weight="bold"'
        parts += _bar(LEFT, y, ours * scale, "kogtune"), _text(LEFT + ours * scale - 4, y, f"{ours:.0f}", inside)
        y += BAR_HEIGHT + 1
        parts += _bar(LEFT, y, vllm * scale, "vLLM 0.26"), _text(LEFT + vllm * scale + 4, y, f"{vllm:.0f}")
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13"'
    return "\n".join((f"<svg {frame}>", *parts, "</svg>\n"))


if __name__ == "__main__":
    CHART.write_text(draw(charted_speeds()), "utf-8")
