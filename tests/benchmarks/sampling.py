"""Times what schemas, penalties and log-probabilities cost a stream, and prints a line of JSON for each row.

python -m tests.benchmarks.sampling shape:llama-3.2-1b 32/512

Other options go to `kogtune serve`. The rows take turns, so that a drift in the card's speed affects them alike. Every
reply is sampled at temperature 1, because a greedy one from random weights repeats one token, and so one mask.
"""

import argparse
import json
from collections import defaultdict
from statistics import median

from tests.benchmarks.batching import CLIENTS, fresh, lengths, run, show
from tests.benchmarks.streams import NO_DRAFTS
from tests.support.servers import in_a_process

RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "status": {"enum": ["open", "closed", "blocked"]},
    "count": {"type": "integer", "minimum": 0, "maximum": 9999},
    "urgent": {"type": "boolean"},
}


def list_of(properties):
    """Return the fields of a request for a list of objects, which is too long to end before max_tokens."""
    item = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    schema = {"type": "array", "items": item, "minItems": 200}
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        "ignore_eos": False,
    }


ROWS = {
    "free": {},
    "schema of short fields": list_of(RECORD),
    "schema of long strings": list_of({"text": {"type": "string"}}),
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "5 logprobs": {"logprobs": 5},
    "20 logprobs": {"logprobs": 20},
}


def groups():
    """Yield each row's name, the row that it is compared with, and its clients. The first client is the one timed."""
    for name, fields in ROWS.items():
        yield name, "free", [fields]
    yield "free beside a schema", "free", [{}, ROWS["schema of short fields"]]
    for name in ("free", "schema of short fields", "penalties", "5 logprobs"):
        yield f"{CLIENTS} clients, {name}", f"{CLIENTS} clients, free", [ROWS[name]] * CLIENTS


def main(arguments, serve_options):
    with in_a_process(arguments.model, *NO_DRAFTS, *serve_options) as served:
        card, speeds = served.ask(None, "/v1/models")[1]["data"][0], defaultdict(list)
        print(json.dumps({"model": card["id"], **card["kogtune"]}), flush=True)
        for turn in range(1 + arguments.runs):
            for name, _, clients in groups():
                sampling = ({"temperature": 1, "seed": turn * CLIENTS + at} | it for at, it in enumerate(clients))
                timed, *_ = run(served.url, [fresh(*arguments.lengths) | it for it in sampling])
                speeds[name] += [timed.tokens_per_s] if turn else []  # the first turn warms up
    for name, free, _ in groups():
        show(name, "tokens_per_s", speeds[name], of_free=round(median(speeds[name]) / median(speeds[free]), 3))


if __name__ == "__main__":
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("lengths", type=lengths, metavar="IN/OUT")
    parser.add_argument("--runs", type=int, default=5, help="how many times to time each row")
    main(*parser.parse_known_args())
