"""The accuracy rule for a checkpoint of any family."""

import json

from tests.support.checkpoints import Rule, random_ids, transformers_logits
from tests.support.laneformers import defined_logits


def rule_for(folder, token_ids, device="cpu"):
    """Return the rule. Laneformer isn't in transformers, so its reference is `defined_logits`."""
    is_laneformer = "num_lanes" in json.loads((folder / "config.json").read_text())
    return Rule(folder, token_ids, device, defined_logits if is_laneformer else transformers_logits)


def check_logits(kernel, folder, count):
    """Check the logits for `count` random tokens against the rule, and return them."""
    ids = random_ids(count, 32)
    logits = kernel.logits(ids)
    rule_for(folder, ids).check_logits(logits)
    return logits
