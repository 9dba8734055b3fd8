"""The accuracy rule for experts, against transformers with its routing forced to a backend's.

check_experts(backend, folder, ids, prefilled=3)
check_experts(backend, checkpoint.dequantized, ids)    # for a quantised checkpoint
"""

from functools import partial
from pathlib import Path

import torch
import transformers

from kogtune.engine.reference.accuracy import Yardstick, routing_problem
from kogtune.engine.reference.routing import empty_choices
from tests.support import mxfp4
from tests.support.checkpoints import Rule, random_ids


class ForcedRule(Rule):
    """The rule for one input, whose tokens use the experts in `choices`, which is `[layers, tokens, top_k]`."""

    def __init__(self, folder, token_ids, choices, device="cpu"):
        self.choices = choices
        self.exact, self.exact_scores = forced_transformers(folder, token_ids, choices, torch.float32, device)
        self.rough, self.rough_scores = forced_transformers(folder, token_ids, choices, torch.bfloat16, device)

    def check_choices(self):
        for layer, exact in self.exact_scores.items():
            problem = routing_problem(self.choices[layer], exact, self.rough_scores[layer])
            assert problem is None, f"in layer {layer}, {problem}"


def check_experts(backend, folder, token_ids, prefilled=0, device="cpu"):
    """Check a loaded backend's logits and choices against the rule, and return both. transformers runs on `device`."""
    choices = empty_choices(backend.placement.spec.dims, len(token_ids))
    logits = backend.logits(token_ids, prefilled, choices=choices)
    rule = ForcedRule(folder, token_ids, choices, device)
    rule.check_choices()
    rule.check_logits(torch.cat((rule.exact[:prefilled], logits)), prefilled)
    return logits, choices


def check_accuracy(kernel, folder, token_ids, prefilled, device="cpu"):
    """Check a model that may or may not have experts, and return its logits."""
    if kernel.placement.spec.dims.experts:
        return check_experts(kernel, folder, token_ids, prefilled, device)[0]
    logits, rule = kernel.logits(token_ids, prefilled), Rule(folder, token_ids, device)
    rule.check_logits(torch.cat((rule.exact[:prefilled], logits)), prefilled)
    return logits


def check_against_the_reference(target):
    """Load a target such as a shape, check it against kogtune's own reference, and return its backend."""
    kernel, weights = target.load()
    kernel.configure(kernel.default_config(target.placement))
    spec, ids = target.placement.spec, random_ids(200, 515)
    logits = kernel.logits(ids, 40, choices=(choices := empty_choices(spec.dims, len(ids))))
    assert Yardstick.measure(spec, weights, ids, 40, choices).problem(logits) is None
    return kernel


@torch.no_grad()
def forced_transformers(folder, token_ids, choices, dtype, device="cpu"):
    """Return the logits, and a dict of each sparse layer's `[tokens, experts]` router scores."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, scores = (
        load(mxfp4.for_transformers(Path(folder)), dtype=dtype, experts_implementation="eager").to(device),
        {},
    )

    def force(layer, router, _inputs, outputs):
        assert choices[layer].min() >= 0, f"layer {layer}'s choices weren't all recorded"
        is_reversed = not outputs[0].is_floating_point()  # Granite's router, in transformers 5.17
        logits, chosen = outputs[-1 if is_reversed else 0], choices[layer].to(device)
        scores[layer] = logits.float().cpu()
        weights = logits.float().softmax(1).gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights /= weights.sum(1, keepdim=True)
        return (logits, weights.to(dtype), chosen)[:: -1 if is_reversed else 1]

    def force_gemma(layer, router, inputs, _outputs):
        logits = router.proj(router.norm(inputs[0]) * router.scale * router.scalar_root_size)
        _, weights, chosen = force(layer, router, inputs, (logits,))
        return logits, weights * router.per_expert_scale[chosen], chosen

    for layer, block in enumerate(model.get_decoder().layers):
        for module in block.modules():
            if type(module).__name__.endswith("TopKRouter"):
                module.register_forward_hook(partial(force, layer))
            elif type(module).__name__ == "Gemma4TextRouter":
                module.register_forward_hook(partial(force_gemma, layer))
    logits = model(torch.tensor([token_ids], device=device)).logits[0].float().cpu()
    assert scores, "found no router"
    return logits, scores
