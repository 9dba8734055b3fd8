"""Times a batching server from another process, and prints a line of JSON for each row of the batching table.

python -m tests.benchmarks.batching shape:llama-3.2-1b 32/512
python -m tests.benchmarks.batching shape:qwen3-8b 64/1024 --cached 8192/256 --pause 16384
python -m tests.benchmarks.batching shape:qwen3-8b 64/1024 --quantize fp8
python -m tests.benchmarks.batching shape:qwen3-30b-a3b 64/1024

One server runs all the rows. Other options, such as --db and --max-context, go to `kogtune serve`. Prompts are token
ids, replies are greedy and ignore end tokens, and nothing is cached unless the row says so.
"""

import argparse
import json
import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from tests.benchmarks.streams import NO_DRAFTS, stream_all, together
from tests.support.servers import in_a_process

CLIENTS = 8
WARM_UP_TOKENS = 16

chance = random.Random(0)


def fresh(prompt_tokens, new_tokens):
    """Return the body of a request that shares nothing with any other."""
    prompt = chance.choices(range(256), k=prompt_tokens)  # ids that every vocabulary has
    return {"prompt": prompt, "max_tokens": new_tokens, "prompt_cache_key": secrets.token_hex(8)}


def run(url, bodies, then=(), cached=0):
    """Stream the replies, and check that they did the work that the row names."""
    timelines = stream_all(url, bodies, then)
    done = [(it.cached_tokens, it.tokens) for it in timelines]
    assert done == [(cached, body["max_tokens"]) for body in (*bodies, *then)], done
    return timelines


def show(row, unit, values, **more):
    figures = {"row": row, unit: round(median(values), 1), "runs": [round(value, 1) for value in values]}
    print(json.dumps(figures | more), flush=True)


def request_medians(rounds):
    """Return the medians of the server's own timings of each request."""
    names, timelines = ("queue_ms", "first_token_ms", "tokens_per_s"), [it for each in rounds for it in each]
    return {name: round(median(it.kogtune[name] for it in timelines), 1) for name in names}


def many_clients(url, prompt_tokens, new_tokens, runs):
    rounds = [run(url, [fresh(prompt_tokens, new_tokens) for _ in range(CLIENTS)]) for _ in range(runs)]
    row = f"{CLIENTS} clients, {prompt_tokens}/{new_tokens}"
    show(row, "tokens_per_s", [together(each) for each in rounds], each=request_medians(rounds))


def one_client(url, prompt_tokens, new_tokens, runs):
    rounds = [run(url, [fresh(prompt_tokens, new_tokens)]) for _ in range(runs)]
    row = f"1 client, {prompt_tokens}/{new_tokens}"
    show(row, "tokens_per_s", [only.tokens_per_s for [only] in rounds], each=request_medians(rounds))


def cached_clients(url, cached_tokens, new_tokens, runs):
    """Time clients that each add one token to a cached history of their own. Return their tokens/s."""
    run(url, histories := [fresh(cached_tokens, 1) for _ in range(CLIENTS)])
    turns = ([it | {"prompt": [*it["prompt"], at], "max_tokens": new_tokens} for it in histories] for at in range(runs))
    rounds = [run(url, bodies, cached=cached_tokens) for bodies in turns]
    speeds, row = [together(each) for each in rounds], f"{CLIENTS} clients, {cached_tokens} cached, {new_tokens} out"
    show(row, "tokens_per_s", speeds, each=request_medians(rounds))
    return median(speeds)


def longest_pause(url, prompt_tokens, runs):
    """Time the longest wait for a token in the other clients' streams while one long prompt is prefilled."""
    new_tokens = 64 + prompt_tokens // 128  # enough to outlast the prefill, which the assertion checks
    pauses, first_token_ms = [], []
    for _ in range(runs):
        *streams, long = run(url, [fresh(32, new_tokens) for _ in range(CLIENTS - 1)], then=[fresh(prompt_tokens, 1)])
        answered = long.arrivals[0][0]
        assert all(it.arrivals[-1][0] > answered for it in streams), "a stream ended before the prefill did"
        pauses.append(max(end - start for it in streams for start, end in it.gaps() if end > long.sent) * 1e3)
        first_token_ms.append(round((answered - long.sent) * 1e3, 1))
    row = f"longest pause in {CLIENTS - 1} streams beside a prompt of {prompt_tokens}"
    show(row, "ms", pauses, longest_ms=round(max(pauses), 1), its_first_token_ms=first_token_ms)


def prepare_ceiling(model, quantize):
    """Return a function that prints a speed as a fraction of the ceiling. These imports take seconds."""
    from kogtune.bench.ceiling import bytes_per_token, measure_gb_per_s
    from kogtune.bench.workload import Workload
    from kogtune.engine.loader.target import Options, resolve

    def show_fraction(tokens_per_s, cached_tokens, new_tokens, max_batch):
        placement = resolve(Options(model, max_batch=max_batch, quantize=quantize), check_memory=False).placement
        # The replies' tokens aren't known here. `kogtune bench --batch` counts the experts that were really chosen.
        experts = placement.spec.dims.experts and placement.spec.dims.experts.expected_distinct(min(CLIENTS, max_batch))
        read = bytes_per_token(placement, placement.spec.dtype, Workload(cached_tokens, new_tokens), CLIENTS, experts)
        rate = measure_gb_per_s(placement)
        figures = {"row": "the cached row's ceiling", "ceiling_fraction": round(tokens_per_s * read / (rate * 1e9), 4)}
        figures |= {"experts_if_chosen_evenly": round(experts, 1)} if experts else {}
        print(json.dumps(figures | {"bytes_per_token": read, "gb_per_s": rate, "device": placement.device.name}))

    return show_fraction


def main(arguments, serve_options):
    if arguments.quantize:
        serve_options += "--quantize", arguments.quantize
    with ThreadPoolExecutor(1) as pool:  # prepares the ceiling while the server starts
        ceiling = arguments.cached and pool.submit(prepare_ceiling, arguments.model, arguments.quantize)
        with in_a_process(arguments.model, *NO_DRAFTS, *serve_options) as served:
            pool.shutdown()
            card, url, runs = served.ask(None, "/v1/models")[1]["data"][0], served.url, arguments.runs
            print(
                json.dumps({"model": card["id"], "max_context": card["max_model_len"], **card["kogtune"]}), flush=True
            )
            run(url, [fresh(arguments.lengths[0], WARM_UP_TOKENS) for _ in range(CLIENTS)])
            many_clients(url, *arguments.lengths, runs)
            one_client(url, *arguments.lengths, runs)
            speed = arguments.cached and cached_clients(url, *arguments.cached, runs)
            try:
                if arguments.pause:
                    longest_pause(url, arguments.pause, runs)
            finally:
                if ceiling:
                    served.process.kill()  # the bandwidth probe needs some of its memory
                    served.process.wait()
                    ceiling.result()(speed, *arguments.cached, card["kogtune"]["max_batch"])


def lengths(text):
    prompt_tokens, new_tokens = map(int, text.split("/"))
    return prompt_tokens, new_tokens


if __name__ == "__main__":
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("lengths", type=lengths, metavar="IN/OUT", help=f"time {CLIENTS} clients, and then one")
    parser.add_argument("--cached", type=lengths, metavar="CACHED/OUT", help="also time clients with cached histories")
    parser.add_argument("--pause", type=int, metavar="IN", help="also time the pause that a long prompt causes")
    parser.add_argument("--quantize", choices=("fp8", "int4"), help="as for `kogtune serve`")
    parser.add_argument("--runs", type=int, default=3, help="how many times to time each row")
    main(*parser.parse_known_args())
