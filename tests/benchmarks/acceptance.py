"""Counts how many tokens a round of 4 drafts gives, for a real pair of models. It times nothing, so a CPU will do.

python -m tests.benchmarks.acceptance MODEL DRAFT_MODEL tests/data/prompts/chat.jsonl --new-tokens 48
"""

import argparse
from pathlib import Path
from unittest.mock import patch

from kogtune import Engine
from kogtune.bench.prompts import read_prompts
from kogtune.bench.replies import is_loop
from kogtune.engine.speculation.lengths import Acceptance

DRAFTS = 4


def count(engine, path, new_tokens, temperature):
    chats = ([{"role": "user", "content": prompt}] for prompt in read_prompts(path).values())
    replies = [engine.generate(chat, new_tokens, temperature, seed=0) for chat in chats]
    kept = [reply for reply in replies if not is_loop(reply.token_ids)]
    tokens, rounds = sum(len(it.token_ids) - 1 for it in kept), sum(it.steps - 1 for it in kept)  # the first has none
    acceptance = (tokens - rounds) / sum(it.drafted_tokens for it in kept)
    print(
        f"{path.name}: {len(kept)} replies, {tokens:,} tokens, {tokens / rounds:.2f} a round, {acceptance:.1%} accepted"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft_model")
    parser.add_argument("prompts", type=Path, nargs="+")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    drafting = Engine(arguments.model, max_context=1024, speculate=arguments.draft_model)
    with patch.object(Acceptance, "best_length", lambda _self, _match, most, _cost: min(most, DRAFTS)):
        for each in arguments.prompts:
            count(drafting, each, arguments.new_tokens, arguments.temperature)
