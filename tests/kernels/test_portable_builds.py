"""The portable kernel, compiled for cards that the tests don't have."""

import re
from collections import Counter
from dataclasses import replace
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.backends.portable import card_of
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.shapes import SHAPES
from kogtune.kernels.portable.config import CHOICES, INTERPRETER_CARD, Card, default_config, interpreter_config
from tests.kernels.builds import (
    BUILDS,
    DELAYED,
    LLAMA,
    RAGGED,
    SMALL,
    cases,
    inlined_ir,
    on_card,
    portable,
    shape_spec,
)
from tests.support.builds import (
    AMD_MASK_LOADS,
    CARDS,
    FENCES,
    LOGPROB_STORES,
    MASK_CLOCKS,
    MASK_POLLS,
    dimensions,
    instructions,
    scattered_reductions,
    spilled_bytes,
    weight_loops,
)
from tests.support.markers import slow_case
from tests.support.quantized import INT4_64, INT4_128, INT4_ROWS, REORDERED, packed_in_turn

NVIDIA, AMD = ["sm_80", "sm_89", "sm_90", "sm_120"], ["gfx942", "gfx950"]


def defaults(architectures):
    return cases({architecture: portable(architecture) for architecture in architectures})


def least_weight_loads(build):
    """Count the 16-byte loads that a thread needs for its share of the tiles in flight, for all five matrices."""
    return 5 * build.config.in_flight_bytes // build.threads // 16


def check_fit(build, kernel):
    check_launch(build, kernel)
    assert spilled_bytes(kernel) <= 128
    assert (loops := weight_loops(kernel))
    assert not [it for loop in loops for it in loop if re.search(r"\b(LDL|STL|scratch_)", it)]


def check_launch(build, kernel):
    card = card_of(on_card(build.machine.architecture))
    assert kernel.metadata.launch_cooperative_grid
    assert kernel.metadata.warp_size == (64 if build.machine.is_amd else 32)
    assert kernel.metadata.shared <= build.config.shared_bytes(card, build.batch_rows > 1)
    assert not scattered_reductions(kernel)
    if build.config.protocol == "tagged":  # the other protocol has no polls
        check_no_poll_is_replicated(kernel)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "tile_width"), [("sm_90", 512), ("sm_90", 1024), ("gfx942", 1024)])
def test_no_reduction_of_int4_inputs_would_be_miscompiled(compiled, architecture, tile_width):
    build = portable(
        architecture, packed_in_turn(SMALL, INT4_128, INT4_64, INT4_ROWS, REORDERED), tile_width=tile_width
    )
    check_launch(build, compiled(build))


def check_no_poll_is_replicated(kernel):
    """Check that in every polled tensor, no two threads hold the same word."""
    ir = kernel.asm["ttgir"]
    polls = re.findall(r"(?:ld\.relaxed|kogtune_poll).*-> tensor<([\dx]+)xi32, (\S+?)>", ir)
    assert len(polls) >= 14  # a first read and a retry loop for each of five GEMVs, attention and the grid argmax
    for shape, name in set(polls):
        layout = re.search(rf"^{name} = #ttg.blocked<(.*)>", ir, re.MULTILINE)[1]
        *spans, _order = ([int(size) for size in sizes.split(",")] for sizes in re.findall(r"\[(.*?)\]", layout))
        assert all(prod(span) <= int(size) for size, *span in zip(shape.split("x"), *spans, strict=True))


@pytest.mark.parametrize("build", defaults(CARDS))
def test_the_default_config_fits_the_card(compiled, build):
    check_fit(build, compiled(build))


DENSE = "qwen3-8b", "qwen3.5-27b", "gemma-4-31b", "laneformer-2b"
WITH_EXPERTS = "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b"
OTHER_MODELS = (
    {shape: shape_spec(shape) for shape in DENSE + WITH_EXPERTS}
    | {kind: rounded_spec(LLAMA, kind) for kind in ("fp8", "int4")}
    | {"ragged": RAGGED}
)


@pytest.mark.parametrize(
    "build",
    cases(
        {
            f"{architecture}-{name}": portable(architecture, spec)
            for architecture in ("sm_80", "sm_89", "sm_120", *AMD)
            for name, spec in OTHER_MODELS.items()
        }
    ),
)
def test_other_models_fit_too(compiled, build):
    check_fit(build, compiled(build))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "architecture"),
    dict.fromkeys([*((shape, "sm_89") for shape in SHAPES), *(("llama-3.2-1b", card) for card in CARDS)]),
)
def test_the_default_config_for_a_batch_launches_on_every_card_and_with_every_shape(compiled, shape, architecture):
    """sm_89 has the least shared memory of NVIDIA's cards. These builds spill, as docs/hardware.md says."""
    build = portable(architecture, shape_spec(shape), batched=True)
    check_launch(build, compiled(build))


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("sm_89-batched-ragged", r"mma\.sync\S*\.f32\.f16\.f16\.f32"), ("gfx942-batched-counter", r"v_mfma_f32\S*bf16")],
    ids=["sm_89", "gfx942"],
)
def test_a_batch_uses_the_tensor_cores_for_every_matrix_and_for_attention(compiled, name, instruction):
    kernel = compiled(build := BUILDS[name])
    check_launch(build, kernel)
    assert re.search(instruction, instructions(kernel))
    results = re.findall(r"tt\.dot .*-> tensor<\S+ (#[a-z]+)", kernel.asm["ttgir"])
    assert len(results) >= 7  # five matrices, the keys and the values
    assert set(results) == {"#mma"}  # with any other layout, Triton falls back on scalar FMAs


@pytest.mark.parametrize("build", defaults(NVIDIA))
def test_on_nvidia_words_have_device_scope_and_weights_come_16_bytes_at_a_time(compiled, build):
    ptx = instructions(compiled(build))
    assert f".target {build.machine.architecture}" in ptx
    scoped = set(re.findall(r"\b(?:ld|st)\.(?:relaxed|volatile)\S*", ptx))
    with_the_host = {"ld.volatile.global.b32", "st.relaxed.sys.global.b32"}  # the cancel flag and the token
    with_the_host |= {"ld.relaxed.sys.global.b32", "ld.volatile.global.v4.b32", "st.relaxed.sys.global.b64"}
    assert scoped == {"ld.relaxed.gpu.global.b32", "st.relaxed.gpu.global.b32", *with_the_host}
    assert (ptx.count("ld.volatile"), ptx.count("ld.relaxed.sys")) == (2, MASK_POLLS)  # the flag, and the masks
    assert ptx.count("st.relaxed.sys") == 1 + LOGPROB_STORES
    assert ptx.count("fence.acq_rel.gpu") == FENCES
    weights = re.findall(r"ld\.global\S*evict_first\S*", ptx)
    assert len(weights) >= least_weight_loads(build)
    assert all(load.endswith(".v4.b32") for load in weights)
    # Every wait is bounded.
    assert ptx.count("%globaltimer") - MASK_CLOCKS == ptx.count("retry:") >= 7


@pytest.mark.parametrize("build", defaults(AMD))
def test_on_amd_words_have_device_scope_and_weights_come_16_bytes_at_a_time(compiled, build):
    kernel = compiled(build)
    gcn, llvm = instructions(kernel), kernel.asm["llir"]
    assert re.search(rf'amdgcn_target "\S+-{build.machine.architecture}"', gcn)
    accesses = [
        (name, " ".join(re.findall(r"\b(?:sc0|sc1|nt)\b", operands)))
        for name, operands in re.findall(r"^\s*(?:global|buffer|flat)_((?:load|store)\w+)([^;\n]*)", gcn, re.MULTILINE)
    ]
    for access in ("load", "store"):
        in_source = len(re.findall(rf'{access} atomic i32.*syncscope\("agent"\)', llvm))
        assert accesses.count((f"{access}_dword", "sc1")) >= in_source >= 14
    # The cancel flag, the wait for masks and a thread's words of them, the token, and the logprobs.
    with_the_host = Counter(name for name, bits in accesses if bits == "sc0 sc1")
    assert with_the_host == {
        "load_dword": 1 + MASK_POLLS + AMD_MASK_LOADS,
        "store_dword": 1,
        "store_dwordx2": LOGPROB_STORES,
    }
    assert gcn.count("buffer_wbl2 sc1") == gcn.count("buffer_inv sc1") == FENCES
    streamed = [name for name, bits in accesses if "nt" in bits]
    assert len(streamed) >= least_weight_loads(build)
    assert set(streamed) == {"load_dwordx4"}
    assert gcn.count("s_memrealtime") - MASK_CLOCKS == gcn.count("HW_REG_XCC_ID") >= 7  # every wait is bounded


def test_on_amd_the_counter_protocol_releases_and_acquires_in_every_phase(compiled):
    gcn = instructions(compiled(BUILDS["gfx942-batched-counter"]))
    assert min(gcn.count("buffer_wbl2 sc1"), gcn.count("buffer_inv sc1")) > FENCES  # the tagged protocol's
    # A wait for shared memory may come between a write-back and its own wait.
    waited = re.findall(r"buffer_wbl2 sc1\s+(?:s_waitcnt lgkmcnt\(0\)\s+)?(?:;;#ASMSTART\s+)?s_waitcnt vmcnt\(0\)", gcn)
    assert len(waited) == gcn.count("buffer_wbl2")  # LLVM alone drops some of these waits


def test_copies_of_the_buffers_fit_and_leave_each_thread_its_own_words(compiled):
    kernel = compiled(build := BUILDS["sm_90-copies"])
    check_fit(build, kernel)
    assert "%smid" in instructions(kernel)


def test_packed_weights_come_16_bytes_at_a_time_and_stay_in_the_thread_that_loaded_them(compiled):
    kernel = compiled(build := BUILDS["sm_90-copies"])
    assert set(re.findall(r"ld\.global\S*evict_first\S*?((?:\.v\d)?\.b\d+)", instructions(kernel))) == {".v4.b32"}
    moved = re.findall(r"convert_layout \S+ : tensor<([\dx]+)x[a-z]", kernel.asm["ttgir"])
    shapes = [[int(size) for size in shape.split("x")] for shape in moved]
    assert max(map(prod, shapes)) == build.config.tile_width  # the inputs
    assert not re.search(rf"convert_layout \S+ : tensor<32x{build.config.tile_rows}x\d+x\d+xi32", kernel.asm["ttgir"])


def test_on_amd_subnormals_are_kept_because_the_int4_gemv_multiplies_them(compiled):
    assert ".amdhsa_float_denorm_mode_32 3" in instructions(compiled(BUILDS["gfx942-two-shot"]))


@pytest.mark.parametrize(
    ("name", "scoped"),
    [("sm_80-delayed", r"(?:ld|st)\.relaxed\.sys"), ("gfx942-two-shot", r"global_(?:load|store)_dword .*sc0 sc1")],
    ids=["sm_80", "gfx942"],
)
def test_words_between_ranks_have_system_scope(compiled, name, scoped):
    kernel = compiled(BUILDS[name])
    check_fit(BUILDS[name], kernel)
    for_sampling = MASK_POLLS + (AMD_MASK_LOADS if BUILDS[name].machine.is_amd else LOGPROB_STORES)
    assert len(re.findall(scoped, instructions(kernel))) - for_sampling >= 17  # four all-reduces, and the token


# Each case is a card, the options of a build, and a change to one parameter.
ONE_ROW_CHANGES = [
    ("sm_90", {}, {"tile_width": 512}),
    ("sm_90", {}, {"tile_rows": 32}),
    ("sm_90", {}, {"tiles_ahead": 1}),
    ("sm_90", {}, {"double_buffer": True}),
    ("sm_90", {}, {"evict_first": False}),
    ("sm_90", {}, {"programs": 100}),
    ("sm_90", {}, {"warps": 4}),
    ("sm_90", {}, {"keys_per_thread": 2}),
    ("sm_90", {}, {"split_positions": 512}),
    ("sm_90", {}, {"stream_positions": 512}),
    ("sm_90", {}, {"protocol": "counter"}),
    ("sm_90", {}, {"backoff_ns": 32}),
    ("sm_90", {"ranks": 2}, {"collective": "two-shot"}),
    ("sm_90", {"spec": DELAYED, "copies": 2}, {"grouped": True}),
    ("gfx942", {}, {"evict_first": False}),
    ("gfx942", {}, {"backoff_ns": 32}),
    ("gfx942", {}, {"copies": 4}),
]
CHANGES = ONE_ROW_CHANGES + [
    (card, usual | {"batched": True}, change)
    for card, usual, change in ONE_ROW_CHANGES
    if not {"stream_positions", "double_buffer"} & set(change)  # the tuner doesn't search these for a batch
]


def each_change(quick=()):
    """Parametrise a test over pairs of builds. Each takes seconds, so all but those named in `quick` are slow."""
    named = {
        f"{card}-{'batched-' * ('batched' in usual)}{next(iter(change))}": (
            portable(card, **{"spec": SMALL} | usual),
            portable(card, **{"spec": SMALL} | usual | change),
        )
        for card, usual, change in CHANGES
    }
    return pytest.mark.parametrize(
        ("usual", "changed"), [case if name in quick else slow_case(*case) for name, case in named.items()], ids=named
    )


def test_every_parameter_has_a_change_to_test():
    assert {name for *_, change in CHANGES for name in change} == {*CHOICES, "programs"}


@each_change(quick=["sm_90-tiles_ahead"])
def test_every_parameter_changes_the_ir(usual, changed):
    assert inlined_ir(changed) != inlined_ir(usual)


def test_the_ir_is_the_same_for_a_parameter_that_has_no_effect():
    """One rank has no collective. If the choice of one changed the IR, the test above would pass for any parameter."""
    usual = portable("sm_90", SMALL)
    assert inlined_ir(replace(usual, config=replace(usual.config, collective="two-shot"))) == inlined_ir(usual)


@each_change()
def test_every_parameter_changes_the_instructions(compiled, usual, changed):
    assert instructions(compiled(changed)) != instructions(compiled(usual))


cards = st.builds(
    Card, st.integers(1, 400), st.integers(16384, 1 << 17), st.integers(32768, 1 << 18), st.sampled_from([32, 64])
)


@given(dimensions(), cards, st.integers(1, 256))
def test_the_default_is_legal_on_any_card_and_in_the_interpreter(dims, card, cores):
    assert default_config(dims, card).problem(card) is None
    assert interpreter_config(dims, cores).problem(INTERPRETER_CARD) is None


@given(dimensions(), st.sampled_from(list(CARDS)), st.integers(1, 256))
def test_the_default_for_a_batch_is_legal_on_every_card_and_in_the_interpreter(dims, architecture, cores):
    card = card_of(on_card(architecture))
    assert default_config(dims, card, batched=True).problem(card, batched=True) is None
    assert interpreter_config(dims, cores, batched=True).problem(INTERPRETER_CARD, batched=True) is None


def test_the_default_follows_the_sms_the_registers_and_the_shared_memory():
    a100 = card_of(on_card("sm_80"))
    roomy = default_config(LLAMA.dims, a100)
    assert default_config(LLAMA.dims, replace(a100, sm_count=24)).programs <= 24 < roomy.programs
    assert default_config(LLAMA.dims, replace(a100, registers=32768)).in_flight_bytes < roomy.in_flight_bytes
    assert default_config(LLAMA.dims, replace(a100, shared_bytes=32768)).keys_per_thread < roomy.keys_per_thread


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"programs": 109}, "resident"),
        ({"tiles_ahead": 5}, "tiles_ahead"),
        ({"warps": 16}, "a row for each warp"),
        ({"tile_width": 128}, "a column for each thread"),
        ({"tile_width": 4096}, "registers"),
    ],
)
def test_illegal_configs_say_why(change, cause):
    assert cause in replace(portable("sm_80").config, **change).problem(card_of(on_card("sm_80")))
