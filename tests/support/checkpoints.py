"""Small checkpoints of every model family, built with transformers, and the accuracy rule that tests apply to them."""

import os
import random
from copy import deepcopy
from functools import cache
from itertools import chain
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.support import mtp, mxfp4

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def sized(model_type, hidden, ffn, heads, kv_heads, vocab=512, **rest):
    """Return the config.json of a model of these sizes. It has two layers, unless `rest` says otherwise."""
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "num_hidden_layers": 2,
        "max_position_embeddings": 8192,
        "eos_token_id": None,
        **rest,
    }


MODELS = {
    "llama2": sized("llama", 256, 688, 4, 4, rope_parameters={"rope_type": "linear", "factor": 2.0}),
    "llama3": sized("llama", 576, 1536, 9, 3, tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE),
    "mistral": sized("mistral", 128, 14336, 4, 2, head_dim=96, sliding_window=20),
    "qwen2": sized("qwen2", 896, 640, 14, 2, use_sliding_window=True, sliding_window=24, max_window_layers=1),
    "qwen3": sized("qwen3", 320, 768, 4, 2, head_dim=128, tie_word_embeddings=True),
    "yarn": sized("qwen3", 128, 256, 4, 2, head_dim=64, rope_parameters=YARN_ROPE, max_position_embeddings=2048),
    # No size is a multiple of a tile, every matrix has a bias, and ids don't fit 16 bits.
    "ragged": sized("llama", 75, 301, 3, 1, vocab=70001, head_dim=24, attention_bias=True, mlp_bias=True),
    # Most of a GPU's CTAs get no row of any matrix.
    "tiny": sized("llama", 32, 48, 2, 1, vocab=50),
    # Rows span several tiles, and with few CTAs each one needs several tile groups.
    "wide": sized("qwen3", 2560, 2304, 40, 8, vocab=2000, head_dim=64),
    # The widest heads and the most query heads per KV head that streamed KV supports. The window spans many tiles.
    "one-kv-head": sized("mistral", 128, 256, 16, 1, head_dim=256, sliding_window=700),
}

# These have eight KV heads, so they shard over up to eight ranks. No FFN or vocabulary size is a multiple of eight.
DIVISIBLE = {
    "split-llama": sized("llama", 256, 691, 16, 8, vocab=509, attention_bias=True, mlp_bias=True),
    "split-mistral": sized("mistral", 128, 1540, 8, 8, vocab=70001, head_dim=96, sliding_window=20),
    "split-qwen2": sized("qwen2", 384, 636, 24, 8, vocab=510, max_position_embeddings=16384),
    "split-qwen3": sized("qwen3", 320, 770, 8, 8, vocab=515, head_dim=64, tie_word_embeddings=True),
}

# The same features, at sizes that Triton's interpreter runs in seconds. Sliding windows are shorter than the inputs.
MINIATURES = {
    "mini-llama2": sized("llama", 48, 80, 2, 2, vocab=96, rope_parameters={"rope_type": "linear", "factor": 2.0}),
    "mini-llama3": sized("llama", 48, 80, 6, 2, vocab=96, tie_word_embeddings=True, rope_parameters=LLAMA3_ROPE),
    "mini-mistral": sized("mistral", 48, 80, 2, 1, vocab=96, head_dim=40, sliding_window=3),
    "mini-qwen2": sized(
        "qwen2", 48, 80, 3, 1, vocab=96, use_sliding_window=True, sliding_window=3, max_window_layers=1
    ),
    "mini-qwen3": sized("qwen3", 48, 80, 2, 1, vocab=96, head_dim=32, tie_word_embeddings=True),
    "mini-yarn": sized("llama", 48, 80, 2, 1, vocab=96, rope_parameters=YARN_ROPE, max_position_embeddings=128),
    "mini-ragged": sized("llama", 75, 141, 3, 1, vocab=101, head_dim=24, attention_bias=True, mlp_bias=True),
    "mini-split": sized(
        "llama", 40, 53, 8, 8, vocab=41, head_dim=8, attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    ),
    # One layer makes each token cheap. With one head, a few CTAs are enough to exercise split-KV.
    "mini-shallow": sized("llama", 16, 16, 1, 1, vocab=32, num_hidden_layers=1),
}


def qwen3_moe(hidden, ffn, heads, kv_heads, experts, top_k, expert_ffn, **rest):
    routing = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": expert_ffn}
    return sized("qwen3_moe", hidden, ffn, heads, kv_heads, **{"norm_topk_prob": True, **routing, **rest})


def granitemoe(hidden, heads, kv_heads, experts, top_k, expert_ffn, **rest):
    routing = {"num_local_experts": experts, "num_experts_per_tok": top_k, "tie_word_embeddings": True}
    multipliers = {"embedding_multiplier": 6.0, "attention_multiplier": 0.125, "residual_multiplier": 0.4}
    return sized("granitemoe", hidden, expert_ffn, heads, kv_heads, logits_scaling=3.0, **routing | multipliers | rest)


# Mixtures of experts. Each has two KV heads and shards over two or four ranks. The minis suit Triton's interpreter.
SPARSE = {
    # No size is a multiple of a tile, and the second of four layers is dense.
    "qwen3-moe": qwen3_moe(
        200, 301, 4, 2, 21, 5, 139, vocab=515, head_dim=64, num_hidden_layers=4, mlp_only_layers=[1]
    ),
    "granitemoe": granitemoe(384, 12, 2, 32, 8, 128, vocab=515, attention_bias=True),
    # A dense layer, then a sparse one whose routing weights are not renormalised.
    "mini-qwen3-moe": qwen3_moe(
        40, 53, 4, 2, 5, 2, 27, vocab=41, head_dim=8, decoder_sparse_step=2, norm_topk_prob=False
    ),
    "mini-granitemoe": granitemoe(32, 4, 2, 6, 3, 24, vocab=41, attention_bias=True),
}


def qwen3_5(hidden, ffn, heads, kv_heads, head_dim, linear, pattern="LF", **rest):
    """`linear` has DeltaNet's key heads, value heads and their two widths. `pattern` has a letter for each layer."""
    keys = "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
    kinds = [{"L": "linear_attention", "F": "full_attention"}[letter] for letter in pattern]
    own = {"head_dim": head_dim, "layer_types": kinds, "num_hidden_layers": len(kinds), "mtp_num_hidden_layers": 1}
    family = "qwen3_5_moe_text" if "num_experts" in rest else "qwen3_5_text"
    return sized(family, hidden, ffn, heads, kv_heads, **dict(zip(keys, linear, strict=True)) | own | rest)


def shared_experts(experts, top_k, ffn, shared_ffn):
    routing = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": ffn}
    return routing | {"shared_expert_intermediate_size": shared_ffn}


def multimodal(text):
    """Return the config of a checkpoint as Qwen publishes it, which has this text model and a vision tower."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_position_embeddings": 4}
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": vision}
    return outer | {"tie_word_embeddings": text.get("tie_word_embeddings", False)}


# Models with DeltaNet layers and an MTP head. Each shards over two ranks. The minis suit Triton's interpreter.
HYBRID = {
    "qwen3.5": multimodal(qwen3_5(256, 512, 6, 2, 256, (4, 12, 128, 128), "LLLF", tie_word_embeddings=True)),
    # No size is a multiple of a tile, and each rank has an odd number of value heads.
    "qwen3.5-moe": multimodal(
        qwen3_5(200, 0, 4, 2, 64, (2, 6, 40, 72), "LFL", vocab=515, **shared_experts(21, 5, 139, 75))
    ),
    "mini-qwen3.5": qwen3_5(40, 53, 4, 2, 16, (2, 4, 8, 16), vocab=41, tie_word_embeddings=True),
    "mini-qwen3.5-moe": qwen3_5(
        40, 0, 2, 2, 8, (2, 2, 16, 8), "FL", vocab=41, linear_conv_kernel_dim=3, **shared_experts(5, 2, 27, 19)
    ),
}


def gpt_oss(hidden, ffn, heads, kv_heads, head_dim, experts, top_k, window, **rest):
    rope = YARN_ROPE | {"rope_theta": 150000.0, "truncate": False}
    own = {"head_dim": head_dim, "num_local_experts": experts, "num_experts_per_tok": top_k, "sliding_window": window}
    own |= {"rope_parameters": rope, "quantization_config": {"quant_method": "mxfp4"}}
    return sized("gpt_oss", hidden, ffn, heads, kv_heads, **own | rest)


GPT_OSS = {
    # As in the real models, rows aren't whole panels or tiles, and eight query heads share a KV head.
    "gpt-oss": gpt_oss(288, 2208, 16, 2, 64, 11, 4, 128, vocab=515, num_hidden_layers=4),
    "mini-gpt-oss": gpt_oss(32, 64, 4, 2, 8, 5, 2, 3, vocab=41),
    "mini-gpt-oss-bf16": gpt_oss(40, 27, 4, 2, 8, 5, 2, 3, vocab=41, swiglu_limit=1.5, quantization_config=None),
}


def gemma4(hidden, ffn, heads, kv_heads, head_dim, window, pattern="SG", **rest):
    """`pattern` has a letter for each layer. Global layers have half as many KV heads, which are twice as wide."""
    kinds = [{"S": "sliding_attention", "G": "full_attention"}[letter] for letter in pattern]
    own = {"layer_types": kinds, "num_hidden_layers": len(kinds), "sliding_window": window, "head_dim": head_dim}
    own |= {"global_head_dim": 2 * head_dim, "num_global_key_value_heads": kv_heads // 2, "attention_k_eq_v": True}
    own |= {"final_logit_softcapping": 4.0, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True}
    return sized("gemma4_text", hidden, ffn, heads, kv_heads, **own | rest)


def gemma_experts(experts, top_k, ffn):
    return {"enable_moe_block": True, "num_experts": experts, "top_k_experts": top_k, "moe_intermediate_size": ffn}


def with_vision(text):
    """Return the config of a checkpoint as Google publishes it."""
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "position_embedding_size": 4}
    return {"model_type": "gemma4", "text_config": text, "vision_config": vision}


GEMMA = {
    "gemma4": with_vision(gemma4(328, 701, 16, 4, 256, 150, "SSGSG", vocab=515)),
    "gemma4-moe": with_vision(gemma4(200, 301, 8, 2, 256, 150, "SGSG", vocab=515, **gemma_experts(21, 5, 139))),
    "mini-gemma4": gemma4(40, 53, 4, 2, 8, 3, vocab=41),
    # Its global layer comes first and has its own values, which take more of the KV pool than a sliding layer's.
    "mini-gemma4-moe": with_vision(
        gemma4(40, 53, 4, 2, 8, 3, "GSG", vocab=41, attention_k_eq_v=False, **gemma_experts(5, 2, 27))
    ),
    "wide-heads": gemma4(32, 32, 2, 2, 256, 12, vocab=41),
}

EVERY = MODELS | DIVISIBLE | MINIATURES | SPARSE | HYBRID | GPT_OSS | GEMMA


def build(folder, config, dtype=torch.bfloat16, **saving):
    """Write a checkpoint with seeded random weights, and return its folder.

    The initial values that transformers picks would hide bugs: norm weights of 1, biases of 0, and uniform attention.
    """
    torch.manual_seed(0)
    settings = deepcopy(config)  # transformers edits the RoPE settings in place
    is_mxfp4, config = settings.pop("quantization_config", None), transformers.AutoConfig.for_model(**settings)
    is_multimodal = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    _randomised(model, config).to(dtype).save_pretrained(folder, **saving)
    if getattr(config.get_text_config(), "mtp_num_hidden_layers", 0):
        mtp.add_head(folder, _randomised(mtp.Head(model.get_decoder()), config).to(dtype))
    return mxfp4.quantize(folder) if is_mxfp4 else folder


@torch.no_grad()
def _randomised(model, config):
    for name, weight in chain(model.named_parameters(), (it for it in model.named_buffers() if "scalar" in it[0])):
        if "k_norm" in name and config.model_type.startswith("gemma4"):  # its scores aren't scaled
            weight.normal_(1.5, 0.3).div_(len(weight) ** 0.5)
        elif name.endswith(("scale", "scalar", "sinks")):
            weight.normal_(1.0, 1.0 if "sinks" in name else 0.2)
        elif "norm" in name:
            is_offset = config.model_type.startswith("qwen3_5") and "linear_attn" not in name
            weight.normal_(0.0 if is_offset else 1.0, 0.3)
        elif name.endswith("gate_up_proj_bias"):  # some of gpt-oss's activations pass their limit
            weight.normal_(0.0, 0.3)[:, ::7].mul_(20)
        elif "bias" in name:
            weight.normal_(0.0, 0.3)
        elif "A_log" in name:  # some heads forget within a few tokens, and some remember for hundreds
            weight.copy_(torch.linspace(-6, 0, len(weight)))
        else:
            weight.normal_(0.0, (1.5 if "q_proj" in name or "k_proj" in name else 1.0) * weight.shape[-1] ** -0.5)
    return model


@cache
def smollm2_folder():
    """Return the folder of SmolLM2-135M-Instruct: the one in KOGTUNE_TEST_SMOLLM2, or else a download."""
    return os.environ.get("KOGTUNE_TEST_SMOLLM2") or download(SMOLLM2)


def download(smollm2):
    """Return the folder of one of SmolLM2's sizes, given its id on the Hub."""
    # Each file is fetched by name, because a mirror of the Hub may serve the files but not a commit's listing.
    (folder,) = {str(Path(hf_hub_download(smollm2, name)).parent) for name in SMOLLM2_FILES}
    return folder


def cut_smollm2(folder, layers=3, vocab=4096):
    """Write SmolLM2 cut to a few layers and a small vocabulary, for tests that need real weights and their outliers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder(), num_hidden_layers=layers)
    model.resize_token_embeddings(vocab)
    model.save_pretrained(folder)
    return folder


def talker(folder):
    """Write a tiny random model with SmolLM2's tokenizer and chat template, plus special tokens for tool calls."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder())
    tokenizer.add_tokens(["<|python_tag|>", "[TOOL_CALLS]", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return build(folder, sized("llama", 32, 48, 2, 1, vocab=len(tokenizer), max_position_embeddings=2048))


def random_ids(count, vocab, seed=0):
    return random.Random(seed).choices(range(vocab), k=count)


@torch.no_grad()
def transformers_logits(folder, token_ids, dtype, device="cpu"):
    options = {"dtype": dtype, "experts_implementation": "eager"}  # its grouped GEMM refuses awkward sizes
    model = transformers.AutoModelForCausalLM.from_pretrained(mxfp4.for_transformers(Path(folder)), **options).to(
        device
    )
    return model(torch.tensor([token_ids], device=device)).logits[0].float().cpu()


def relative_error(logits, exact):
    return ((logits.double() - exact).norm() / exact.double().norm()).item()


class Rule:
    """The accuracy rule for one input: an error of at most 1.1 times that of the reference in bfloat16.

    `exact` holds the reference's logits in float32, and `rough` those in bfloat16. It defaults to transformers.
    """

    def __init__(self, folder, token_ids, device="cpu", reference=transformers_logits):
        self.exact = reference(folder, token_ids, torch.float32, device)
        self.rough = reference(folder, token_ids, torch.bfloat16, device)

    def check_logits(self, logits, start=0):
        exact, rough = self.exact[start:], self.rough[start:]
        assert relative_error(logits[start:], exact) <= 1.1 * relative_error(rough, exact)

    def check_greedy(self, prompt, reply):
        """Check that each token is the argmax, to within bfloat16's error. The input must be `prompt + reply`."""
        rows = slice(len(prompt) - 1, -1)
        exact = self.exact[rows]
        shortfall = exact.max(1).values - exact[range(len(reply)), reply]
        assert (shortfall <= 1.1 * (self.rough[rows] - exact).abs().max(1).values).all()
