"""Times a grammar's masks on the CPU, for a checkpoint's tokenizer or a shape's made-up vocabulary. No weights load.

python -m tests.benchmarks.masks HuggingFaceTB/SmolLM2-135M-Instruct shape:smollm2-135m shape:llama-3.2-1b
"""

import json
import re
import sys
import time

import numpy as np

from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.structured.constraints import Constraint

RUNS = 20
TEXT = {"type": "string"}
FIELDS = {
    "name": TEXT,
    "age": {"type": "integer", "minimum": 0},
    "role": {"enum": ["author", "editor", "reader"]},
    "tags": {"type": "array", "items": TEXT | {"maxLength": 20}},
    "note": TEXT,
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON}
NOTE = "She wrote the first of the three reports last spring, and is now working on a longer one about the harbour."
REPLY = json.dumps(
    [
        {"name": f"Person {at}", "age": at, "role": "editor", "tags": ["maps", "old ships"], "note": NOTE}
        for at in range(5)
    ]
)
PIECES = re.findall(r" ?\w+| ?[^\w ]+", REPLY)  # about one for each token. Every vocabulary gets the same masks.


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def report(model):
    target = resolve(Options(model, "cpu"), check_memory=False)
    compiler, vocab = target.source.grammars, target.placement.spec.dims.vocab
    _, first_s = timed(compiler.compile, Constraint.json_object())
    grammar, compile_s = timed(lambda: compiler.compile(Constraint.json_schema(SCHEMA | {"title": model})))
    _, cached_s = timed(lambda: compiler.compile(Constraint.json_schema(SCHEMA | {"title": model})))
    byte_tokens = {data[0]: it for it in range(vocab) if len(data := compiler.tokenizer.token_bytes(it) or b"") == 1}
    words, runs = np.empty(-(-vocab // 32), np.int32), []
    for _ in range(RUNS):
        matcher, times = grammar.matcher(), []
        for piece in PIECES:
            times.append(timed(matcher.fill_mask, words)[1])
            for byte in piece.encode():
                matcher.consume(byte_tokens[byte])
        assert matcher.error is None
        runs.append(times)
    micros = np.median(runs, axis=0) * 1e6
    print(
        f"{model} ({vocab:,} tokens): first constraint {first_s:.1f} s, new schema {compile_s * 1e3:.1f} ms, "
        f"cached {cached_s * 1e3:.2f} ms; {len(PIECES)} masks: "
        f"mean {micros.mean():.0f} us, median {np.median(micros):.0f}, p99 {np.percentile(micros, 99):.0f}"
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        report(name)
