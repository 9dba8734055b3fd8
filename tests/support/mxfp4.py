"""Turns a 16-bit gpt-oss checkpoint into one whose experts are in MXFP4, in the layout that OpenAI publishes."""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

TWIN = "dequantized"  # the subfolder that has the same values in 16 bits, as transformers dequantises them


def quantize(folder):
    """Replace the experts' matrices with random codes, whose scales differ enough to show a wrong one."""
    twin = shutil.copytree(folder, folder / TWIN, ignore=shutil.ignore_patterns(TWIN))
    plain = load_file(twin / "model.safetensors")
    packed, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        grid, usual = (experts, rows, columns // 32), 125 - round(math.log2(columns) / 2)
        packed[f"{name}_blocks"] = blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        packed[f"{name}_scales"] = scales = torch.randint(usual - 1, usual + 2, grid, generator=generator).byte()
        plain[name] = convert_moe_packed_tensors(blocks, scales).to(plain[name].dtype)
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": skipped}}
    (folder / "config.json").write_text(json.dumps(json.loads((twin / "config.json").read_text()) | settings))
    return folder


def for_transformers(folder):
    return folder / TWIN if (folder / TWIN).exists() else folder
