"""Runs one vLLM engine for `vllm_peer`, in vLLM's own environment. It was written for vLLM 0.26.

It reads a model from stdin and starts, prints a line, and waits for another. Then it prints the rows' speeds as JSON.
vLLM runs in this process, with torch.compile and CUDA graphs. There is no HTTP and no detokenizing, which favours it.
"""

import json
import os
import random
import sys
import tempfile
import time
from itertools import count
from statistics import median

from transformers import AutoConfig
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

WARM_UP_TOKENS, MOST_RUNS, ENOUGH_S = 8, 5, 2.0
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
    "gpt_oss": "GptOssForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
}
# The presets FP8_DYNAMIC and W4A16 of compressed-tensors. Their weights are in the formats that `--quantize` gives.
SCHEMES = {
    "fp8": {
        "format": "float-quantized",
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
    },
    "int4": {
        "format": "pack-quantized",
        "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
    },
}
NOT_QUANTISED = ["re:.*lm_head", "re:.*visual.*", r"re:.*mlp\.gate$", "re:.*shared_expert_gate", "re:.*in_proj_[ab]$"]

request_ids = map(str, count())


def write_config(model, folder):
    """Write the config.json that a checkpoint of this shape would have."""
    fields, family = model["config"], model["config"]["model_type"]
    outer = {"architectures": [ARCHITECTURES[family]], "dtype": "bfloat16"}
    if scheme := SCHEMES.get(model["quantize"]):
        groups = {"config_groups": {"all": {"targets": ["Linear"], **scheme}}, "ignore": NOT_QUANTISED}
        outer["quantization_config"] = {"quant_method": "compressed-tensors", "format": scheme["format"], **groups}
    if family.startswith("qwen3_5"):  # vLLM knows it only as the text half of a multimodal model
        text = fields | {"mamba_ssm_dtype": "float32"}
        fields = {"model_type": family.removesuffix("_text"), "text_config": text}
        fields["tie_word_embeddings"] = text["tie_word_embeddings"]
    AutoConfig.for_model(**fields, **outer).save_pretrained(folder)


def engine_arguments(model, folder):
    write_config(model, folder)
    context = max(row["prompt_tokens"] + row["new_tokens"] for row in model["rows"])
    requests = max(row["requests"] for row in model["rows"])
    arguments = {
        "model": folder,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "max_model_len": context,
        "max_num_seqs": requests,
        "max_num_batched_tokens": min(2048, requests * context),  # saves memory; a long prompt's prefill isn't timed
        "kv_cache_memory_bytes": model["cache_bytes"],
        "gpu_memory_utilization": 0.01,  # with a KV budget, this is only the share that must be free at the start
        "gdn_prefill_backend": "triton",  # the default needs FlashInfer
    }
    if model["config"]["model_type"] == "gemma4_text":
        arguments["attention_backend"] = "TRITON_ATTN"  # the default needs the CuTe DSL
    return arguments


def tokens_per_s(engine, row, new_tokens):
    """Time new prompts as `kogtune bench` does: one request from its first token, and several from their submission."""
    greedy = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
    )
    prompts = [random.choices(range(1000, 30000), k=row["prompt_tokens"]) for _ in range(row["requests"])]
    submitted, arrivals = time.perf_counter(), []
    for prompt in prompts:
        engine.add_request(next(request_ids), {"prompt_token_ids": prompt}, greedy)
    while engine.has_unfinished_requests():
        arrivals += [time.perf_counter() for reply in engine.step() for _ in reply.outputs[0].token_ids]
    assert len(arrivals) == len(prompts) * new_tokens
    if len(prompts) > 1:
        return len(arrivals) / (arrivals[-1] - submitted)
    return (new_tokens - 1) / (arrivals[-1] - arrivals[0])


def speed(engine, row):
    """Return the median of several runs. It starts no more once they have taken `ENOUGH_S`."""
    speeds, deadline = [], time.perf_counter() + ENOUGH_S
    while len(speeds) < MOST_RUNS and time.perf_counter() < deadline:
        speeds.append(tokens_per_s(engine, row, row["new_tokens"]))
    return median(speeds)


def main(answers):
    model = json.loads(input())
    with tempfile.TemporaryDirectory() as folder:
        engine = LLM(**engine_arguments(model, folder)).llm_engine
        for row in model["rows"]:
            tokens_per_s(engine, row, WARM_UP_TOKENS)
        print("ready", file=answers, flush=True)
        input()
        print(json.dumps({row["name"]: speed(engine, row) for row in model["rows"]}), file=answers, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as pipe:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps vLLM's own output out of the answers
        main(pipe)
