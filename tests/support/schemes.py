"""Tiny quantised checkpoints in every scheme, each beside a float32 copy that an outside oracle dequantised.

    checkpoint = write(folder, "awq-g64")    # or the `quantized` fixture
    checkpoint.rule(ids).check_logits(checkpoint.engine(backend="torch").logits(ids))

compressed-tensors ("CT") writes and reads its own formats and Qwen's, and reads AWQ. GPTQModel wrote and read the
checkpoints in `RECORDED`. The other GPTQ ones have CT's codes and weights, in the layout that those pin down.
"""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from kogtune import Engine
from kogtune.engine.loader.rounding import round_to_nearest
from kogtune.kernels.formats import ROUNDED_FORMATS
from tests.support.checkpoints import Rule, build, multimodal, qwen3_5, qwen3_moe, shared_experts, sized

RECORDED = {f"gptqmodel-{path.name}": path for path in sorted((Path(__file__).parent.parent / "data/gptq").iterdir())}
EVERY_LAYER = r"model\.layers\."


@dataclass(frozen=True)
class Way:
    """How one module is quantised. A block of (0, 0) is the whole tensor, and one of (1, 0) is a row."""

    kind: str
    block: tuple[int, int]
    scale_dtype: torch.dtype = torch.bfloat16
    symmetric: bool = True
    shuffle: int | None = None  # the seed of the order of its columns, as with `desc_act`

    def scheme(self, targets=("Linear",)):
        rows, columns = self.block
        if rows > 1:
            scope = {"strategy": "block", "block_structure": [rows, columns]}
        else:
            scope = (
                {"strategy": "group", "group_size": columns} if columns else {"strategy": ("tensor", "channel")[rows]}
            )
        bits, number, layout = (8, "float", "float-quantized") if self.kind == "fp8" else (4, "int", "pack-quantized")
        weights = QuantizationArgs(num_bits=bits, type=number, symmetric=self.symmetric, **scope)
        return QuantizationScheme(targets=list(targets), weights=weights, format=layout)


def fp8(rows, columns, **rest):
    return Way("fp8", (rows, columns), **rest)


def int4(group, scale_dtype=torch.float16, **rest):
    return Way("int4", (1, group), scale_dtype, **rest)


@dataclass(frozen=True)
class Recipe:
    method: str  # a key of `_WRITERS`
    model: dict
    ways: dict  # maps a pattern to the way of the modules that it matches, or to None; the first match wins
    dtype: torch.dtype = torch.bfloat16


@dataclass(frozen=True)
class QuantizedCheckpoint:
    folder: Path
    dequantized: Path
    options: dict = field(default_factory=dict)  # what `Engine` needs beside the folder

    def engine(self, **options):
        return Engine(self.folder, **self.options, **options)

    def rule(self, token_ids, device="cpu"):
        return Rule(self.dequantized, token_ids, device)

    @property
    def weights(self):
        return load_file(self.dequantized / "model.safetensors")


# No size is a multiple of a block or a word, and every matrix has a bias. Each model can be cut between two ranks.
RAGGED = sized("llama", 140, 301, 4, 2, vocab=101, head_dim=40, attention_bias=True, mlp_bias=True)
# Whole words, but the last group of each row is partial.
PARTIAL = sized("qwen2", 160, 296, 4, 2, vocab=104)


def grouped(size, **rest):
    """Return a model whose rows have odd numbers of groups, so that a cut between two ranks splits a group."""
    return sized("qwen3", 3 * size, 5 * size, 4, 2, vocab=104, head_dim=3 * size // 4, **rest)


def _everywhere(method, model, way, dtype=torch.bfloat16):
    return Recipe(method, model, {EVERY_LAYER: way}, dtype)


_MIXED = {
    r"model\.layers\.0\.mlp\.down": None,
    r".*\.0\.self_attn\.k_proj": int4(32, torch.float32, symmetric=False),  # fused with coarser parts
    r".*\.0\.self_attn\.v_proj": int4(0),
    r".*\.0\.mlp\.gate": fp8(0, 0),
    r".*\.1\.mlp": fp8(128, 128),
    r".*\.mlp": fp8(1, 0),
    "lm_head": int4(64),
    "model": int4(64, torch.bfloat16),
}
# In each of these fused matrices, one part is 16-bit, or of another kind, or has its columns in another order.
_UNFUSABLE = {
    r".*\.0\.self_attn\.v_proj": None,
    r".*\.0\.mlp\.up": fp8(1, 0),
    r".*\.1\.self_attn\.k_proj": int4(32, shuffle=1),
    "model": int4(32),
}
RECIPES = {
    "qwen-fp8": _everywhere("fp8", RAGGED, fp8(128, 128)),
    "qwen-fp8-whole-blocks": _everywhere(
        "fp8", sized("qwen3", 256, 384, 4, 2), fp8(128, 128, scale_dtype=torch.float32)
    ),
    "ct-fp8-tensor": _everywhere("ct", RAGGED, fp8(0, 0, scale_dtype=torch.float32)),
    "ct-fp8-channel": Recipe("ct", RAGGED, {".": fp8(1, 0)}),  # the LM head too
    "ct-fp8-block": _everywhere("ct", RAGGED, fp8(48, 64, scale_dtype=torch.float16), torch.float16),
    "ct-int4-g128": _everywhere("ct", grouped(128, tie_word_embeddings=True), int4(128, torch.bfloat16)),
    "ct-int4-g32-zeros": _everywhere("ct", grouped(32), int4(32, torch.bfloat16, symmetric=False)),
    "ct-int4-row": _everywhere("ct", RAGGED, int4(0)),
    "ct-int4-row-zeros": _everywhere("ct", RAGGED, int4(0, symmetric=False)),
    "ct-int4-actorder": _everywhere("ct", grouped(64), int4(64, torch.bfloat16, shuffle=0)),
    "ct-mixed": Recipe("ct", grouped(64, num_hidden_layers=3), _MIXED),
    "ct-unfusable": Recipe("ct", grouped(32), _UNFUSABLE),
    "awq-g64": _everywhere("awq", grouped(64), int4(64, symmetric=False), torch.float16),
    "awq-g128": _everywhere("awq", grouped(128), int4(128, symmetric=False), torch.float16),
    "gptq-g128": _everywhere("gptq", PARTIAL, int4(128), torch.float16),
    "gptq-desc-act": _everywhere("gptq", PARTIAL, int4(64, symmetric=False, shuffle=0), torch.float16),
    "gptq-v2-g32": Recipe("gptq_v2", PARTIAL, {".": int4(32, symmetric=False)}, torch.float16),
}
ROUNDED = {f"rounded-{kind}": kind for kind in ROUNDED_FORMATS}  # 16-bit checkpoints, to load with `quantize`
NAMES = [*RECIPES, *RECORDED, *ROUNDED]


def sparse(size, ffn):
    """Return a dense layer and two sparse ones. They have whole words, and a cut between two ranks splits a group."""
    return qwen3_moe(
        2 * size, size, 4, 2, 8, 3, ffn, vocab=104, head_dim=size // 4, num_hidden_layers=3, mlp_only_layers=[0]
    )


_ROUTER = r".*\.mlp\.gate$"
_OWN_ORDERS = {rf".*\.experts\.{index}\.": int4(32, symmetric=False, shuffle=index) for index in range(1, 8)}
_MIXED_EXPERTS = {
    r".*\.1\.mlp\.experts\.2\.": int4(32, torch.float32, symmetric=False),
    r".*\.1\.mlp\.experts\.5\.": int4(64, shuffle=0),
    r".*\.2\.mlp\.experts\.3\.down": None,
    r".*\.2\.mlp\.experts\.4\.up": fp8(1, 0),
    EVERY_LAYER: int4(64),
}
# Mixtures of experts, which are kept out of `NAMES` because their accuracy rule is another.
SPARSE_RECIPES = {
    "moe-qwen-fp8": Recipe("fp8", sparse(64, 139), {_ROUTER: None, EVERY_LAYER: fp8(128, 128)}),
    "moe-ct-fp8-channel": _everywhere("ct", sparse(32, 43), fp8(1, 0)),  # the routers too
    "moe-ct-int4-g32": Recipe("ct", sparse(32, 96), {_ROUTER: None, EVERY_LAYER: int4(32, torch.bfloat16)}),
    "moe-ct-mixed": Recipe("ct", sparse(64, 128), _MIXED_EXPERTS),
    "moe-awq-g64": _everywhere("awq", sparse(64, 192), int4(64, symmetric=False), torch.float16),
    # The first expert has its columns in their own order, as if calibration had sent it no token.
    "moe-gptq-desc-act": Recipe(
        "gptq", sparse(32, 104), _OWN_ORDERS | {EVERY_LAYER: int4(32, symmetric=False)}, torch.float16
    ),
}


def hybrid(**rest):
    return multimodal(qwen3_5(64, 128, 2, 2, 32, (2, 4, 16, 32), vocab=48, **rest))


_GATES = r".*(in_proj_[ab]|mlp\.gate)$"
HYBRID_RECIPES = {
    "hybrid-qwen-fp8": Recipe(
        "fp8", hybrid(**shared_experts(4, 2, 64, 128)), {_GATES: None, "model|mtp.layers": fp8(128, 128)}
    ),
    "hybrid-gptq": Recipe("gptq", hybrid(), {"model.*(qkv|z|proj)$": int4(32)}),  # the MTP head stays in 16 bits
    "hybrid-ct-int4": Recipe("ct", hybrid(), {_GATES: None, ".": int4(32, symmetric=False)}),  # both heads too
}


def write(folder, name):
    """Write the checkpoint called `name`, which is one of `NAMES` or has a recipe, and its dequantised copy."""
    stored, options = folder / "stored", {}
    if name in RECORDED:
        shutil.copytree(RECORDED[name], stored)
        weights = {key: torch.from_numpy(it) for key, it in np.load(stored / "dequantized.npz").items()}
    elif name in ROUNDED:
        options, held = {"quantize": ROUNDED[name]}, ROUNDED_FORMATS[ROUNDED[name]]
        tensors = load_file(build(stored, RAGGED) / "model.safetensors")
        weights = {key: round_to_nearest(it, held).dequantize() for key, it in tensors.items() if "proj.weight" in key}
    else:
        weights = _quantize(stored, (RECIPES | SPARSE_RECIPES | HYBRID_RECIPES)[name])
    return QuantizedCheckpoint(stored, _write_dequantized(folder / "dequantized", stored, weights), options)


def rewrite(folder, change_tensors=None, **settings):
    """Change a checkpoint in place: its tensors with a function, and keys of its `quantization_config`."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))
    if change_tensors:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change_tensors(tensors)
        _save(folder, tensors)
    return folder


def _save(folder, tensors):
    copies = {name: it.clone(memory_format=torch.contiguous_format) for name, it in tensors.items()}
    save_file(copies, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def _write_dequantized(folder, stored, weights):
    folder.mkdir()
    config = json.loads((stored / "config.json").read_text())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(stored / "model.safetensors")
    kept = ".weight", "bias", "A_log", "_proj"
    _save(folder, {name: it.float() for name, it in tensors.items() if name.endswith(kept)} | weights)
    return folder


_LINEAR = re.compile(r"(?!model\.visual).*(proj(_[a-z]+)?|mlp\.gate|lm_head|mtp\.fc)\.weight")


def _quantize(folder, recipe):
    """Write a recipe's checkpoint, and return the oracle's weights for its quantised modules."""
    tensors = load_file(build(folder, recipe.model, recipe.dtype) / "model.safetensors")
    (write_module, describe), weights = _WRITERS[recipe.method], {}
    for name in [name for name in tensors if _LINEAR.fullmatch(name)]:
        module = name.removesuffix(".weight")
        if way := next((way for pattern, way in recipe.ways.items() if re.match(pattern, module)), None):
            stored, weights[name] = write_module(tensors.pop(name).float(), way)
            tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in stored.items() if suffix != "bias"}
            if "bias" in stored:
                tensors.setdefault(f"{module}.bias", stored["bias"])
    _save(folder, tensors)
    rewrite(folder, **describe(recipe.ways))
    return weights


def _calibrate(weight, way):
    """Return scales and zero points. They vary more than a real calibration's, so that a misplaced one shows."""
    rows, columns = (side or whole for side, whole in zip(way.block, weight.shape, strict=True))
    blocks = pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows)).unflatten(1, (-1, columns))
    largest = blocks.unflatten(0, (-1, rows)).abs().amax((1, 3))
    scales = (largest * (0.8 + torch.rand(largest.shape)) / (448 if way.kind == "fp8" else 7)).to(way.scale_dtype)
    zeros = torch.randint(-3, 4, largest.shape, dtype=torch.int8)
    zeros.view(-1)[3::29], zeros.view(-1)[5::31] = -8, 7
    state = {"weight_scale": scales.flatten() if way.block == (0, 0) else scales}
    return state if way.symmetric else state | {"weight_zero_point": zeros}


def _decompress(stored, way):
    scheme, exact = way.scheme(), stored | {"weight_scale": stored["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(exact, scheme)["weight"]


def _ct(weight, way):
    """Return a module's tensors as CT stores them, and its weights as CT reads them."""
    scheme, (rows, columns) = way.scheme(), weight.shape
    if way.kind == "int4":  # CT takes only whole groups
        weight = pad(weight, (0, -columns % (way.block[1] or columns)))
    state = {"weight": weight, **_calibrate(weight, way)}
    stored = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
    exact = _decompress(stored, way)
    if way.kind == "fp8":
        return stored, exact
    order = torch.arange(columns)
    if way.shuffle is not None:
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(way.shuffle))
        stored["weight_g_idx"] = (order // way.block[1]).int()
    codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, order]
    stored |= {"weight_packed": pack_to_int32(codes, 4), "weight_shape": torch.tensor([rows, columns])}
    return stored, exact[:, order]


def _qwen(weight, way):
    stored, exact = _ct(weight, way)
    return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}, exact


def _signed_codes(stored):
    """Return the codes and zero points of CT's tensors, from -8 to 7."""
    codes, grid = unpack_from_int32(stored["weight_packed"], 4, stored["weight_shape"]), stored["weight_scale"].shape
    if "weight_zero_point" not in stored:
        return codes, torch.zeros(grid, dtype=torch.int8)
    return codes, unpack_from_int32(stored["weight_zero_point"], 4, grid, packed_dim=0)


def _awq(weight, way):
    ct, _ = _ct(weight, way)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    qweight, qzeros = (pack_to_int32(it[order].T, 4) for it in _signed_codes(ct))
    stored = {"qweight": qweight, "qzeros": qzeros, "scales": ct["weight_scale"].T}
    converted = AutoAWQConverter(group_size=way.block[1]).process({f"x.{key}": it for key, it in stored.items()})
    return stored, _decompress({key.removeprefix("x."): it for key, it in converted.items()}, way)


def _gptq(weight, way, offset=1):
    ct, exact = _ct(weight, way)
    codes, zeros = _signed_codes(ct)
    return {
        "qweight": pack_to_int32(codes, 4).T,
        "qzeros": pack_to_int32((zeros.T + 8 - offset) % 16 - 8, 4),
        "scales": ct["weight_scale"].T,
        "g_idx": ct.get("weight_g_idx", torch.arange(weight.shape[1], dtype=torch.int32) // way.block[1]),
        "bias": torch.zeros(len(weight), dtype=torch.float16),  # AutoGPTQ saves one even if the model has none
    }, exact


def _describe_ct(ways):
    """Return CT's config. It tries patterns in alphabetical order, so each is given a prefix that sorts in ours."""
    targets = {f"re:(?#{place}){pattern}": way for place, (pattern, way) in enumerate(ways.items())}
    groups = {f"group_{place}": way.scheme([target]) for place, (target, way) in enumerate(targets.items()) if way}
    if len(groups) == 1:
        next(iter(groups.values())).targets = ["Linear"]
    layouts = {group.format for group in groups.values()}
    has_head = any(re.match(pattern, "lm_head") for pattern in ways)
    return QuantizationConfig(
        config_groups=groups,
        format=layouts.pop() if len(layouts) == 1 else "mixed-precision",
        ignore=[target for target, way in targets.items() if not way] + ["lm_head"] * (not has_head),
        quantization_status="compressed",
    ).model_dump(mode="json")


def _describe_qwen(ways):
    [way] = filter(None, ways.values())
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": way.block}


def _describe_awq(ways):
    [way] = ways.values()
    return {"quant_method": "awq", "bits": 4, "group_size": way.block[1], "version": "GEMM", "zero_point": True}


def _describe_gptq(ways):
    way = next(iter(ways.values()))  # the others may differ only in their order
    options = {"group_size": way.block[1], "sym": way.symmetric, "desc_act": way.shuffle is not None}
    return {"quant_method": "gptq", "bits": 4, **options}


_WRITERS = {
    "ct": (_ct, _describe_ct),
    "fp8": (_qwen, _describe_qwen),
    "awq": (_awq, _describe_awq),
    "gptq": (_gptq, _describe_gptq),
    "gptq_v2": (
        lambda weight, way: _gptq(weight, way, offset=0),
        lambda ways: _describe_gptq(ways) | {"checkpoint_format": "gptq_v2"},
    ),
}
