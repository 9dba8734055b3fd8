"""Times an installed vLLM on the work of `tests.benchmarks.batching`, and prints a line of JSON for each row.

python -m tests.benchmarks.vllm_peer                       # the default rows
python -m tests.benchmarks.vllm_peer qwen3-8b:64/1024      # SHAPE:IN/OUT

It was written for vLLM 0.26. vLLM gets the shape's dimensions and dummy weights, and runs with torch.compile and CUDA
graphs. It runs in the caller's process, with no HTTP and no detokenizing, which favours it. Starting takes minutes, so
the rows start side by side and are then timed in turn. Together they must fit the card.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

ROWS = "llama-3.2-1b:32/512", "qwen3-8b:64/1024"
CLIENTS = 8
ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # greedy decoding doesn't use it, so FlashInfer needn't be installed
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class Row(NamedTuple):
    shape: str
    config: dict
    prompt_tokens: int
    new_tokens: int

    @classmethod
    def parse(cls, text):
        from kogtune.engine.loader.shapes import SHAPES  # not at the top, so that vLLM's processes import none of ours

        known = {name: config for name, config in SHAPES.items() if config["model_type"] in ARCHITECTURES}
        if not (match := re.fullmatch(r"(.+):(\d+)/(\d+)", text)) or match[1] not in known:
            raise argparse.ArgumentTypeError(f"{text!r} is not SHAPE:IN/OUT with one of {', '.join(known)}")
        return cls(match[1], known[match[1]], int(match[2]), int(match[3]))


def engine_arguments(row, folder):
    """Write the row's config.json to `folder`, and return the arguments for `vllm.LLM`."""
    from transformers import AutoConfig

    architectures = [ARCHITECTURES[row.config["model_type"]]]
    config = AutoConfig.for_model(**row.config, architectures=architectures, dtype="bfloat16")
    config.save_pretrained(folder)
    context = 2 * (row.prompt_tokens + row.new_tokens)  # twice the need, so that no request is preempted
    bytes_per_position = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    return {
        "model": folder,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": context,
        "max_num_seqs": CLIENTS,
        "kv_cache_memory_bytes": CLIENTS * context * bytes_per_position,
        "gpu_memory_utilization": 0.1,  # with a KV budget, this is only the share that must be free at the start
    }


def seconds(llm, row, requests, new_tokens):
    """Return the time from submitting new prompts to their last token."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(1000, 30000), k=row.prompt_tokens)} for _ in range(requests)]
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    started = time.perf_counter()
    replies = llm.generate(prompts, greedy, use_tqdm=False)
    elapsed = time.perf_counter() - started
    assert [len(reply.outputs[0].token_ids) for reply in replies] == [new_tokens] * requests
    return elapsed


def run_row(row, runs, parent):
    """Start vLLM, tell the parent, and time the row when the parent answers."""
    started = time.perf_counter()
    import torch
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        llm = vllm.LLM(**engine_arguments(row, folder))
        for requests in (1, CLIENTS):
            seconds(llm, row, requests, 16)
    found = {"shape": row.shape, "in": row.prompt_tokens, "out": row.new_tokens, "vllm": vllm.__version__}
    found |= {"device": torch.cuda.get_device_name(), "ready_s": round(time.perf_counter() - started)}
    parent.send("ready")
    parent.recv()
    count = row.new_tokens
    # One request is timed from its first token, so the time of a one-token reply is taken off.
    one = [(count - 1) / (seconds(llm, row, 1, count) - seconds(llm, row, 1, 1)) for _ in range(runs)]
    together = [CLIENTS * count / seconds(llm, row, CLIENTS, count) for _ in range(runs)]
    for name, speeds in {"1 request": one, f"{CLIENTS} requests": together}.items():
        found[name] = {"tokens_per_s": round(median(speeds), 1), "runs": [round(speed, 1) for speed in speeds]}
    parent.send(found)


def main(rows, runs, lock):
    os.environ.update(ENVIRONMENT | os.environ)
    spawn, processes, pipes, ready, timed = multiprocessing.get_context("spawn"), [], [], [], 0
    try:
        for row in rows:
            ours, theirs = spawn.Pipe()
            processes.append(process := spawn.Process(target=run_row, args=(row, runs, theirs)))
            process.start()
            theirs.close()  # so that `recv` raises if the process dies; it prints its own traceback
            pipes.append(ours)
        for pipe in pipes:
            with suppress(EOFError):
                pipe.recv()
                ready.append(pipe)
        print(f"{len(ready)} of {len(rows)} rows are ready to time.", file=sys.stderr, flush=True)
        with lock.open("a") if lock else tempfile.TemporaryFile() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            for pipe in ready:
                with suppress(EOFError):
                    pipe.send("go")
                    print(json.dumps(pipe.recv()), flush=True)
                    timed += 1
    finally:
        for process in processes:
            process.kill()
    if timed < len(rows):
        sys.exit(f"{len(rows) - timed} of {len(rows)} rows failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=Row.parse, metavar="SHAPE:IN/OUT")
    parser.add_argument("--runs", type=int, default=3, help="how many times to time each figure")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="time only while holding flock(1)'s lock on FILE")
    arguments = parser.parse_args()
    main(arguments.rows or [Row.parse(row) for row in ROWS], arguments.runs, arguments.lock)
