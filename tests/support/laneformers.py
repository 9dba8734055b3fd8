"""Small Laneformer checkpoints, and the model's definition written out lane by lane.

tests/data/laneformer holds a sample: a config and seed, and their logits from an independent implementation.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

_DATA = Path(__file__).parents[1] / "data" / "laneformer"
_CASE = json.loads((_DATA / "four-lanes.json").read_text())
with np.load(_DATA / "four-lanes.npz") as _recorded:
    SAMPLE_TOKENS, SAMPLE_LOGITS = _recorded["tokens"].tolist(), torch.from_numpy(_recorded["logits"])

_MINI = _CASE["config"] | {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 32,
    "num_lanes": 2,
    "broadcast_delay": 1,
    "sliding_window": 2,
    "swa_layers": [0, 2],
    "eos_token_id": None,
}
_EIGHT = _CASE["config"] | {
    "num_lanes": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 5,
    "vocab_size": 1000,
    "max_position_embeddings": 16384,
    "sliding_window": 50,
    "eos_token_id": None,
}
VARIANTS = {
    "early": {"use_early_comm": True, "pre_norm_lane_agg": True},
    "own-head": {"lm_head_type": "vocab_parallel", "use_attention_comm": False},
    "quiet-ffn": {"use_mlp_comm": False, "use_early_comm": True, "vocab_size": 37},
}
CONFIGS = {
    "lanes-sample": _CASE["config"],
    "lanes-eight": _EIGHT,
    **{f"lanes-mini-{name}": _MINI | changes for name, changes in VARIANTS.items()},
    **{f"lanes-eight-{name}": _EIGHT | changes for name, changes in VARIANTS.items()},
}


def write(folder, config):
    """Write a checkpoint with seeded weights. Keep the order and scale of the draws: the sample's logits need them."""
    lanes, width, vocab = config["num_lanes"], config["hidden_size"], config["vocab_size"]
    q, ffn = width // lanes, config["intermediate_size"] // lanes
    kv = q * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {"model.tok_embeddings": (vocab, width), "model.norm": (width,)}
    shapes["lm_head"] = (vocab, width) if config["lm_head_type"] == "replicate" else (lanes, vocab // lanes, width)
    layer = {
        "attention_norm": (width,),
        "ffn_norm": (width,),
        "attention.wq": (lanes, q, width),
        "attention.wk": (lanes, kv, width),
        "attention.wv": (lanes, kv, width),
        "attention.wo": (lanes, width, q),
        "feed_forward.w1": (lanes, ffn, width),
        "feed_forward.w3": (lanes, ffn, width),
        "feed_forward.w2": (lanes, width, ffn),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    draws, tensors = np.random.RandomState(_CASE["seed"]), {}
    for name, shape in shapes.items():
        values = draws.standard_normal(shape)
        if len(shape) == 1:
            values = 1 + 0.3 * values
        elif "embeddings" not in name:
            values /= shape[-1] ** 0.5
        tensors[f"{name}.weight"] = torch.from_numpy(values).float().bfloat16()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def defined_logits(folder, token_ids, dtype, device="cpu"):
    """Return the logits by the model's definition.

    This shares no code with the engine: it has no KV cache, and its RoPE rotates adjacent pairs as complex numbers.
    """
    config = json.loads((folder / "config.json").read_text())
    stored = load_file(folder / "model.safetensors", device)
    weights = {name.removeprefix("model.").removesuffix(".weight"): it.to(dtype) for name, it in stored.items()}
    lanes, lag = range(config["num_lanes"]), 2 * config["broadcast_delay"]
    size, at = config["hidden_size"] // config["num_attention_heads"], torch.arange(len(token_ids), device=device)
    angles = at[:, None] * (1.0 / config["rope_theta"] ** (torch.arange(0, size, 2) / size)).to(device)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=config["norm_eps"]) * weights[name]

    def rotated(heads):
        pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(dtype)

    def attention(x, layer, lane):
        wq, wk, wv, wo = (weights[f"layers.{layer}.attention.w{name}"][lane] for name in "qkvo")
        x = norm(x, f"layers.{layer}.attention_norm")
        q, k, v = ((x @ matrix.T).unflatten(1, (-1, size)).transpose(0, 1) for matrix in (wq, wk, wv))
        k, v = (kept.repeat_interleave(len(q) // len(kept), 0) for kept in (rotated(k), v))
        age, window = at[:, None] - at, config["sliding_window"] if layer in config["swa_layers"] else len(at)
        scores = (rotated(q) @ k.mT / size**0.5).masked_fill((age < 0) | (age >= window), -torch.inf)
        return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ wo.T

    def ffn(x, layer, lane):
        gate, down, up = (weights[f"layers.{layer}.feed_forward.w{name}"][lane] for name in "123")
        x = norm(x, f"layers.{layer}.ffn_norm")
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    xs, outputs = [weights["tok_embeddings"][token_ids] for _ in lanes], []
    for module in range(2 * config["num_hidden_layers"]):
        run, communicates = (ffn, config["use_mlp_comm"]) if module % 2 else (attention, config["use_attention_comm"])
        outputs.append(now := [run(xs[lane], module // 2, lane) for lane in lanes])
        for lane in lanes:
            if module < lag and config["use_early_comm"]:
                xs[lane] = xs[lane] + sum(now)
            elif module < lag or not communicates:
                xs[lane] = xs[lane] + len(lanes) ** 0.5 * now[lane]
            else:
                xs[lane] = xs[lane] + now[lane] + sum(outputs[module - lag][other] for other in lanes if other != lane)
    if config["lm_head_type"] == "vocab_parallel":
        logits = torch.cat([norm(xs[lane], "norm") @ weights["lm_head"][lane].T for lane in lanes], 1)
    elif config["pre_norm_lane_agg"]:
        logits = norm(sum(xs), "norm") @ weights["lm_head"].T
    else:
        logits = sum(norm(x, "norm") for x in xs) / len(lanes) @ weights["lm_head"].T
    return logits.float().cpu()
