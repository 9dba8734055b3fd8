"""Has GPTQModel quantise tiny models, and records them in tests/data/gptq with the weights that it reads back.

GPTQModel is too large to install for every run of the tests. The recorded files are from version 7.7.0, on a CPU:

    pip install gptqmodel    # in an environment of its own
    GPTQMODEL_CPU_WORKERS=2 python -m tests.record_gptq
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import build, random_ids, sized

DATA = Path(__file__).parent / "data" / "gptq"
VOCAB = 32
MODEL = sized("llama", 64, 96, 2, 1, vocab=VOCAB, num_hidden_layers=1, eos_token_id=0)
DYNAMIC = {r"-:.*\.o_proj": {}, r"+:.*\.(k|up)_proj": {"group_size": 32, "sym": False}}
SETTINGS = {
    "v1-desc-act": {"group_size": 32, "sym": False, "desc_act": True},
    "v2": {"group_size": 32, "sym": False, "desc_act": False, "format": "gptq_v2"},
    "v1-dynamic": {"group_size": -1, "sym": True, "act_group_aware": False, "dynamic": DYNAMIC},
}


def write_original(folder):
    """Write the 16-bit model. Some rows have no negative weight, so that their zero points are 0."""
    tensors = load_file(weights := build(folder, MODEL, torch.float16) / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["model.layers.0.mlp.up_proj.weight"][::5].abs_()
    save_file(tensors, weights, {"format": "pt"})
    words = Tokenizer(WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1").save_pretrained(folder)


def record(original, saved, settings, folder):
    model = GPTQModel.load(str(original), QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings))
    model.quantize([{"input_ids": random_ids(256, VOCAB, seed), "attention_mask": [1] * 256} for seed in range(4)])
    model.save(str(saved))
    loaded = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16)
    weights = {}
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()  # so that the products aren't rounded
            weights[f"{name}.weight"] = module.dequantize_weight().T.numpy()
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "dequantized.npz", **weights)
    shutil.copy(saved / "model.safetensors", folder)
    (folder / "config.json").write_text(json.dumps(json.loads((saved / "config.json").read_text())) + "\n")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write_original(original := Path(scratch, "original"))
        for name, settings in SETTINGS.items():
            record(original, Path(scratch, name), settings, DATA / name)
