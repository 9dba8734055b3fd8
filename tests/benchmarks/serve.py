"""What serving costs. Each benchmark prints JSON.

python -m tests.benchmarks.serve speed MODEL   # tokens/s over HTTP against the engine's, filters, and first tokens
python -m tests.benchmarks.serve crowd MODEL   # 32 clients until 2,000 replies are checked, and the server's memory

Both take `--quantize fp8` or `--quantize int4`.
"""

import argparse
import json
import random
import time
from statistics import median

import psutil

from tests.benchmarks.streams import NO_DRAFTS
from tests.support.servers import Crowd, chunks_of, in_a_process, until

RUNS, CONTEXT, NEW_TOKENS = 9, 8192, 128
FILTERS = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1},
    "top_p 0.9": {"temperature": 1, "top_p": 0.9},
    "top_p 0.5": {"temperature": 1, "top_p": 0.5},
    "min_p 0.05": {"temperature": 1, "min_p": 0.05},
    "top_k 20, top_p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
}

chance = random.Random(0)


def fresh(count):
    return chance.choices(range(1000, 30000), k=count)


def summary(values):
    return {"median": round(median(values), 1), "lowest": round(min(values), 1), "highest": round(max(values), 1)}


def streamed(served, prompt, max_tokens, **sampling):
    """Return the client's milliseconds from connecting to the first text, and its tokens/s from there."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True, "stream_options": options}
    content, started = json.dumps(body | sampling).encode(), time.perf_counter()
    with served.sending(content) as connection, connection.getresponse() as response:
        arrivals = [(time.perf_counter(), chunk["usage"]) for chunk in chunks_of(response) if "usage" in chunk]
    (first, first_usage), (last, usage) = arrivals[0], arrivals[-1]
    return {
        "first_token_ms": (first - started) * 1e3,
        "tokens_per_s": (usage["completion_tokens"] - first_usage["completion_tokens"]) / (last - first),
        "cached": usage["prompt_tokens_details"]["cached_tokens"],
    }


def serving(model, quantize, max_context):
    return in_a_process(
        model, *NO_DRAFTS, "--max-context", max_context, *(("--quantize", quantize) if quantize else ())
    )


def speed(model, quantize):
    from kogtune import Engine

    engine = Engine(model, max_context=CONTEXT, max_batch=8, quantize=quantize)  # the server's default batch
    with serving(model, quantize, CONTEXT) as served:

        def one_round():
            """Time each case once. Interleaving the cases cancels drift."""
            found = {"engine": engine.generate(fresh(32), NEW_TOKENS, ignore_end=True).tokens_per_s}
            for name, sampling in FILTERS.items():
                found[f"http, {name}"] = streamed(served, fresh(32), NEW_TOKENS, **sampling)["tokens_per_s"]
            for length in (32, 1000):
                found[f"first token ms, {length} new"] = streamed(served, fresh(length), 8)["first_token_ms"]
            streamed(served, history := fresh(4000), 8)
            turn = streamed(served, history + fresh(50), 8)
            assert turn["cached"] == 4000
            return found | {"first token ms, 50 new after 4000": turn["first_token_ms"]}

        _cold, *rounds = (one_round() for _ in range(RUNS + 1))
        setup = served.ask(None, "/v1/models")[1]["data"][0]["kogtune"]
    return {name: summary([found[name] for found in rounds]) for name in rounds[0]} | setup


def crowd(model, quantize):
    with serving(model, quantize, 2048) as served:
        prompts = ([number, *fresh(chance.randrange(1, 300))] for number in range(1, 25))
        sampling = ({"temperature": number % 2, "top_p": 0.9, "seed": number} for number in range(24))
        clients = Crowd(served, [{"prompt": it, "max_tokens": 12} | next(sampling) for it in prompts], good_share=0.85)
        process, found, sent, checked = psutil.Process(served.process.pid), [], 0, 0
        while checked < 2000:
            kinds = clients.run(range(sent, sent := sent + 300))
            checked += kinds["whole"] + kinds["streamed"]
            served.until_admitted(0)
            until(lambda: served.metric("kogtune_kv_pages", state="used") == 0)  # or pages have leaked
            figures = {"resident_mb": round(process.memory_info().rss / 1e6, 1), "open_files": process.num_fds()}
            found.append({"requests": sent, "checked": checked, **figures, "gpu_mb": gpu_megabytes(), "kinds": kinds})
        return found


def gpu_megabytes():
    import pynvml

    try:
        pynvml.nvmlInit()
        return round(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used / 1e6)
    except pynvml.NVMLError:
        return None


if __name__ == "__main__":
    benchmarks = {"speed": speed, "crowd": crowd}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=("fp8", "int4"))
    arguments = parser.parse_args()
    print(json.dumps(benchmarks[arguments.benchmark](arguments.model, arguments.quantize)))
