"""Times the loading of a model's weights, and reports the process's peak resident memory.

    python -m tests.benchmarks.loading MODEL [--device D] [--quantize KIND] [--ranks N] [--write LAYOUT] [--layers N]

`--write one-by-one` or `--write fused` turns a shape into a temporary bfloat16 checkpoint, with its experts stored that
way, and loads that. Its weights are zeros in sparse files, so it takes no disk, and the time leaves out the disk's.
`--layers` cuts a shape to that many layers. `--ranks` loads only the first of that many ranks, as a rehearsal does.
"""

import argparse
import json
import resource
import time
from dataclasses import replace
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.shapes import PREFIX, Shape
from kogtune.engine.loader.slices import EVERY_EXPERT, expected_tensors
from kogtune.engine.model.families import read_spec
from kogtune.kernels.formats import ROUNDED_FORMATS
from kogtune.kernels.sharding import ShardingPlan

SHARD_BYTES = 4 * 10**9  # as in Qwen's checkpoints


def stored_shapes(spec, fused):
    shapes = {}
    for tensor in expected_tensors(spec):
        if not tensor.is_routed:
            shapes[tensor.name] = tensor.shape
            continue
        experts, rows, columns = tensor.shape
        block, _, part = tensor.name.partition(EVERY_EXPERT)
        if not fused:
            shapes |= {f"{block}{expert}{part}": (rows, columns) for expert in range(experts)}
        elif "down" in part:
            shapes[f"{block}down_proj"] = tensor.shape
        else:
            shapes[f"{block}gate_up_proj"] = experts, 2 * rows, columns
    return shapes


def write_zeros(folder, config, fused):
    """Write a sharded checkpoint in which only the headers take space, and return its number of tensors."""
    headers, sizes = [{}], [0]
    for name, shape in stored_shapes(read_spec(config), fused).items():
        if sizes[-1] >= SHARD_BYTES:
            headers, sizes = [*headers, {}], [*sizes, 0]
        start, sizes[-1] = sizes[-1], sizes[-1] + 2 * prod(shape)
        headers[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, sizes[-1]]}
    weight_map = {}
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True)):
        text, shard = json.dumps(header).encode(), f"model-{number}.safetensors"
        text += b" " * (-len(text) % 8)
        with (folder / shard).open("wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
        weight_map |= dict.fromkeys(header, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return len(weight_map)


def peak_resident_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(source, device, quantize, ranks):
    torch.ones(1, device=device).item()  # a GPU's context is no part of loading
    before, started = peak_resident_bytes(), time.perf_counter()
    spec = source.with_stored_formats(read_spec(source.config, source.stored_dtype))
    spec = rounded_spec(spec, quantize) if quantize else spec
    sharding = ShardingPlan(spec.dims, ranks)
    if problem := sharding.problem():
        raise SystemExit(f"Can't use --ranks {ranks}: {problem}.")
    source.check(spec)
    checked = time.perf_counter()
    [weights] = source.load_weights(spec, sharding, [device])
    weights.embedding[0, 0].item()  # waits for a GPU
    loaded, peak = time.perf_counter(), peak_resident_bytes()
    held = sharding.local_lanes * replace(spec, dims=sharding.lane).weight_bytes
    added = peak - before - held * (device == "cpu")
    print(f"Checked in {checked - started:.1f} s, and loaded {held / 1e9:.1f} GB in {loaded - checked:.1f} s.")
    print(f"Peak resident memory: {peak / 1e9:.2f} GB, of which {added / 1e9:.2f} GB is the loader's working space.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quantize", choices=ROUNDED_FORMATS)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--write", choices=["one-by-one", "fused"])
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    if not (is_shape := arguments.model.startswith(PREFIX)) and (arguments.write or arguments.layers):
        parser.error("--write and --layers need a shape")
    source = (Shape.named if is_shape else Checkpoint)(arguments.model)
    if arguments.layers:
        source = Shape(source.name, source.config | {"num_hidden_layers": arguments.layers})
    with TemporaryDirectory() as folder:
        if arguments.write:
            tensors = write_zeros(Path(folder), source.config, fused=arguments.write == "fused")
            print(f"Wrote {read_spec(source.config).weight_bytes / 1e9:.1f} GB in {tensors:,} tensors.")
            source = Checkpoint(folder)
        measure(source, arguments.device, arguments.quantize, arguments.ranks)
