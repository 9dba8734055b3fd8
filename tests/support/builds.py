"""Helpers that read a compiled kernel, and the cards and model dimensions to compile one for."""

import json
import re
import subprocess
from tempfile import NamedTemporaryFile

import triton
from hypothesis import strategies as st

from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.releases import RELEASE
from kogtune.probes.identity import Device, Hardware, Unit


def card(name, architecture, sms, shared_kib):
    return Device("cuda:0", name, "", None, Hardware(architecture, sms), Unit(65536, shared_kib << 10))


CARDS = {
    "sm_80": card("A100", "sm_80", 108, 163),
    "sm_89": card("RTX 4090", "sm_89", 128, 99),
    "sm_90": card("H100", "sm_90", 132, 227),
    "sm_120": card("RTX PRO 6000", "sm_120", 188, 99),
    "gfx942": card("MI300X", "gfx942", 304, 64),
    "gfx950": card("MI355X", "gfx950", 256, 160),
}


def instructions(kernel):
    """Return the PTX or AMDGCN, without its debug information."""
    text = kernel.asm["ptx"].partition(".file")[0] if "ptx" in kernel.asm else kernel.asm["amdgcn"]
    return re.sub(r"^\s*\.loc\b.*\n", "", text, flags=re.MULTILINE)


def cuobjdump(kernel, flag):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


# What every build has for its traffic with the host, besides the cancel flag and the tokens.
MASK_CLOCKS = 2  # the wait for masks reads the clock for its deadline, and on each try
MASK_POLLS = 4  # a thread has four elements of that wait's tensor, of which one at most is read
AMD_MASK_LOADS = 5 if RELEASE == (3, 6) else 1  # the loop that copies a mask, as each LLVM unrolls it
LOGPROB_STORES = 2  # an entry of a record
STEP_CLOCKS = 1  # a batched build sends the time of each step
DRAFT_STORES = 1 + 4  # that time, and a thread's four elements of the tensor that holds the next drafts
FENCES = 4  # before and after both the grid argmax and the masks' grid reduce


def spilled_bytes(kernel):
    """Return the bytes of registers that each thread spills to local memory."""
    if "cubin" in kernel.asm:
        return int(re.search(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage"))[1])
    return int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])[1])


@st.composite
def dimensions(draw):
    """Draw the dimensions of a two-layer model, for Hypothesis."""
    kv_heads, size = draw(st.integers(1, 8)), st.integers(1, 9000)
    heads, head_dim = kv_heads * draw(st.integers(1, 8)), 8 * draw(st.integers(1, 32))
    return Dimensions(2, draw(size), draw(size), heads, kv_heads, head_dim, draw(size), (0, 0))


def scattered_reductions(kernel):
    """Return the layouts of the reductions that Triton 3.6 would miscompile.

    Its shuffles assume that the threads along the reduced axis differ in adjacent bits of their index.
    """
    ttgir, found = kernel.asm["ttgir"], []
    lanes = dict(re.findall(r"(#linear\d*) = #ttg.linear<.*? lane = (.*?), warp", ttgir))
    for axis, layout in re.findall(r'"tt.reduce".*?axis = (\d+).*?\}\) : \(tensor<\w+, (.*?)\) ->', ttgir, re.DOTALL):
        if parent := re.search(r"#linear\d*", layout):
            bases = json.loads(lanes[parent[0]])
            for sliced in reversed(re.findall(r"dim = (\d+)", layout)):
                bases = [basis[: int(sliced)] + basis[int(sliced) + 1 :] for basis in bases]
            if "0" in "".join("01"[basis[int(axis)] > 0] for basis in bases).strip("0"):
                found.append(bases)
    return found


def weight_loops(kernel):
    """Return the instructions of each innermost loop that loads weights, 16 bytes at a time."""
    if "cubin" in kernel.asm:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(kernel, "-sass"))
        code, places = [text for _, text in lines], {f"0x{int(at, 16):x}": n for n, (at, _) in enumerate(lines)}
        branch, weights = r"\bBRA\b.*?(0x[0-9a-f]+)", r"LDG\.E\.EF\.128"
    else:
        code = instructions(kernel).splitlines()
        places = {text.partition(":")[0]: n for n, text in enumerate(code) if text.startswith(".LBB")}
        branch, weights = r"s_c?branch\w* (\.LBB\w+)", r"load_dwordx4 .*\bnt\b"
    jumps = ((places[found[1]], n) for n, text in enumerate(code) if (found := re.search(branch, text)))
    loops = [(start, end) for start, end in jumps if start < end]
    innermost = (one for one in loops if not any(one[0] < start and end < one[1] for start, end in loops))
    return [code[start:end] for start, end in innermost if re.search(weights, "\n".join(code[start:end]))]
