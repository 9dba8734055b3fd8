"""The Hopper kernel's compiled code and its configs, as far as they can be checked with no GPU."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.common.build import unsupported
from kogtune.kernels.common.parameters import cta_count_choices
from kogtune.kernels.compiler import WARPS_APART, WARPS_TOGETHER
from kogtune.kernels.formats import WeightFormat
from kogtune.kernels.hopper.config import CHOICES, default_config
from kogtune.kernels.releases import RELEASE
from tests.kernels.builds import BUILDS, HYBRID, LANEFORMER, LLAMA, cases, hopper, inlined_ir, on_card, shape_spec
from tests.support.builds import (
    DRAFT_STORES,
    FENCES,
    LOGPROB_STORES,
    MASK_CLOCKS,
    MASK_POLLS,
    STEP_CLOCKS,
    card,
    cuobjdump,
    dimensions,
    instructions,
    scattered_reductions,
    spilled_bytes,
)
from tests.support.markers import slow_case
from tests.support.quantized import FORMATS, packed_as

SHARED_BYTES = 227 * 1024
DEFAULTS = {
    shape + "-batched" * batched: hopper(shape_spec(shape), batched=batched)
    for shape in SHAPES
    for batched in (False, True)
} | {
    f"{shape}-mtp": hopper(rounded_spec(read_spec(SHAPES[shape]).with_mtp(), "fp8"))
    for shape in ("qwen3.5-27b", "qwen3.5-35b-a3b")
}


@pytest.mark.parametrize("build", cases(DEFAULTS))
def test_every_shape_compiles_for_sm_90_and_fits_an_sm(compiled, build):
    kernel = compiled(build)
    assert kernel.metadata.target.arch == 90
    assert kernel.metadata.shared <= SHARED_BYTES
    assert kernel.metadata.launch_cooperative_grid
    assert spilled_bytes(kernel) <= 128
    assert "} attributes {llvm.loop_annotation" in kernel.asm["ttgir"], "Triton dropped the step loop's hint"


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "shared_kib"), [("sm_100", 227), ("sm_120", 99)])
@pytest.mark.parametrize(
    ("shape", "rows"), [("qwen3-0.6b", 1), ("gpt-oss-20b", 8), ("qwen3.5-0.8b", 1), ("gemma-4-31b", 1)]
)
def test_the_default_compiles_for_blackwell_and_fits_an_sm(compiled, architecture, shared_kib, shape, rows):
    placement = Placement(shape_spec(shape), (card("A card", architecture, 148, shared_kib),), 160, 0, max_batch=rows)
    config = HopperBackend.default_config(placement)
    assert HopperBackend.problem(config, placement) is None
    kernel = compiled(HopperBackend.build(config, placement))
    assert f".target {architecture}" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= shared_kib * 1024


@pytest.mark.parametrize("name", [name for name in BUILDS if "hopper" in name])
def test_every_listed_build_fits_in_shared_memory(compiled, name):
    """The tightest fits are "hopper-ragged" and "hopper-widest", which have the largest ring."""
    assert compiled(BUILDS[name]).metadata.shared <= SHARED_BYTES
    assert not scattered_reductions(compiled(BUILDS[name]))


@pytest.mark.parametrize(
    "build",
    cases(
        {name: BUILDS[name] for name in ("hopper-local-lanes", "hopper-batched-two-shot")}
        | {"default-local-lanes": hopper(LANEFORMER), "batched-local-lanes": hopper(LANEFORMER, batched=True)}
        | {"8-ranks": hopper(LANEFORMER, ranks=8), "two-shot": hopper(ranks=2, collective="two-shot")}
    ),
)
def test_lanes_use_system_scope_between_ranks_only_and_bound_every_wait(compiled, build):
    ptx = compiled(build).asm["ptx"]
    to_peers = ptx.count("st.relaxed.sys") - build.batch_rows - LOGPROB_STORES  # each row's token goes to the host
    to_peers -= DRAFT_STORES * (build.batch_rows > 1)
    assert (ptx.count("ld.relaxed.sys") > MASK_POLLS) == (to_peers > 0) == (build.sharding.ranks > 1)
    assert ptx.count("retry:") == ptx.count("%globaltimer") - MASK_CLOCKS - STEP_CLOCKS * (build.batch_rows > 1) > 0


@pytest.mark.parametrize("name", ["hopper", "hopper-batched"])
def test_polls_are_scoped_and_bounded(compiled, name):
    ptx = compiled(BUILDS[name]).asm["ptx"]
    assert "ld.relaxed.gpu.global.v4.b32" in ptx
    assert ptx.count("fence.acq_rel.gpu") == ptx.count("fence.proxy.async.global") == FENCES
    assert ptx.count("retry:") == ptx.count("%globaltimer") - MASK_CLOCKS - STEP_CLOCKS * ("batched" in name) > 0


@pytest.mark.parametrize("name", ["hopper", "hopper-batched"])
def test_the_assembler_knows_that_warps_are_converged_at_every_shuffle(compiled, name):
    """Under Triton 3.9 it loses track once in attention by group, and twice in the filters."""
    assert cuobjdump(compiled(BUILDS[name]), "-sass").count("BRA.DIV") <= (0 if RELEASE == (3, 6) else 3)


def test_each_preloaded_matrix_multiplies_every_strip_of_its_inputs(compiled):
    """Gate and up have two row blocks of one strip here, and down has one of two. Triton can mistake the two tuples."""
    build = BUILDS["hopper-ragged"]
    strips = [256 * strip for matrix in build.plan.matrices if matrix.preloaded for strip in range(matrix.strips)]
    read = re.findall(r"memdesc_subslice \S+\[(\d+)\] : !ttg.memdesc<\d+xf32", compiled(build).asm["ttgir"])
    assert list(map(int, read)) == strips == [0, 0, 0, 0, 256]


def test_words_and_the_hosts_token_are_published_with_relaxed_stores(compiled):
    ptx = compiled(BUILDS["hopper"]).asm["ptx"]
    assert not re.search(r"st\.global\.(cg|wt)", ptx)
    assert len(re.findall(r"st\.relaxed\.gpu\S* \[ %", ptx)) >= 8  # the waits' stores to the abort flag have no space
    assert ptx.count("st.relaxed.sys") == 1 + LOGPROB_STORES


def ring_events(kernel):
    """Spell out, in order, the reads of shared memory and the ring's fences, arrivals, expectations and copies."""
    letters = {
        "ld.shared": "r",
        "ldmatrix": "r",
        "fence.proxy.async.shared": "f",
        "mbarrier.arrive.shared": "a",
        "mbarrier.arrive.expect_tx": "e",
        "cp.async.bulk.tensor": "c",
    }
    # Each `.loc` names the source of the instructions after it. The channel of positions has mbarriers too.
    spans = re.findall(r"\.loc\b.*?// (\w+)\.py(.*?)(?=\.loc\b|\Z)", kernel.asm["ptx"], re.DOTALL)
    ptx = "".join(span for source, span in spans if source != "positions")
    return "".join(letters[it] for it in re.findall("|".join(map(re.escape, letters)), ptx))


@pytest.mark.parametrize("name", ["hopper", "hopper-hybrid", "hopper-batched", "hopper-batched-two-shot"])
def test_the_producer_fences_before_it_fills_a_stage(compiled, name):
    events = ring_events(compiled(build := BUILDS[name])).replace("r", "")
    unfenced, fills = re.subn("f" + "ec+" * build.ring.copies_per_tile, "", events)
    assert fills >= 7
    assert "c" not in unfenced


def test_the_producer_has_one_copy_of_each_matrixs_loop(compiled):
    """Unrolled, they would push a layer out of the instruction cache. The first matrix is streamed in three places."""
    build = BUILDS["hopper-experts"]
    assert ring_events(compiled(build)).count("e") == len(build.plan.matrices) + 2 + 2  # and the keys and values


@pytest.mark.parametrize(("name", "products"), [("hopper", 2), ("hopper-batched", 7), ("hopper-batched-two-shot", 7)])
def test_attention_uses_the_tensor_cores_and_in_a_batch_so_does_every_matrix(compiled, name, products):
    kernel = compiled(build := BUILDS[name])
    assert set(re.findall(r"\bmma\.\S+", instructions(kernel))) == {
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    }
    dots = kernel.asm["ttgir"].count("tt.dot ")
    assert dots >= products if build.batch_rows > 1 else dots == products


@pytest.mark.parametrize("name", ["hopper", "hopper-batched", "hopper-quantized"])
def test_warps_wait_for_tiles_and_free_them_with_no_cta_barrier(compiled, name):
    stretches = "".join(re.findall(f"{WARPS_APART}.*?{WARPS_TOGETHER}", compiled(BUILDS[name]).asm["ptx"], re.DOTALL))
    assert "bar.sync" not in stretches
    waits = stretches.count("try_wait") // BUILDS[name].ring.copies_per_tile
    assert stretches.count("elect.sync") == stretches.count("mbarrier.arrive") == waits
    assert waits >= len(BUILDS[name].plan.matrices)


def test_quantised_weights_unpack_in_registers_for_the_same_16_bit_mma(compiled):
    kernel = compiled(BUILDS["hopper-quantized"])
    assert set(re.findall(r"\bmma\.\S+", instructions(kernel))) == {
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    }
    assert spilled_bytes(kernel) <= 128


@pytest.mark.parametrize("held", [*FORMATS, WeightFormat("int4", 32, "fp32", True)], ids=lambda held: held.name)
def test_the_default_for_a_format_has_the_largest_ring_that_its_scales_allow(held):
    placement = on_card("sm_90", packed_as(LLAMA, held))
    config = HopperBackend.default_config(placement)
    assert HopperBackend.problem(config, placement) is None
    for kib in CHOICES["ring_kib"]:
        assert kib <= config.ring_kib or "scales" in HopperBackend.problem(replace(config, ring_kib=kib), placement)
    wide = HopperBackend.problem(replace(config, tile_width=2048, ring_kib=128), placement)
    assert (wide is None) == (held.kind == "fp8")


@pytest.mark.parametrize(("tile_width", "is_streamed"), [(1024, True), slow_case(512, False)])
def test_deltanets_matrices_come_through_the_ring_if_its_tiles_suit_them(compiled, tile_width, is_streamed):
    build = hopper(HYBRID, tile_width=tile_width, copy_kib=16 * tile_width // 1024)
    copies = re.findall(r"async_tma_copy_global_to_local.*xf32", compiled(build).asm["ttgir"])
    assert bool(copies) == build.plan.streams_state == is_streamed


def test_the_launcher_is_given_each_matrixs_descriptor_as_its_own_argument(compiled):
    kernel = compiled(build := BUILDS["hopper"])
    descriptors = [it for it in kernel.src.signature.values() if isinstance(it, str) and it.startswith("tensordesc")]
    assert (
        len(descriptors) == len(kernel.metadata.tensordesc_meta) == len(build.plan.matrices) + 3
    )  # keys, values, states


@pytest.mark.parametrize(("name", "evict_first"), [("hopper", True), ("hopper-traced", False)])
def test_evict_first_puts_a_cache_hint_on_every_tma_copy(compiled, name, evict_first):
    copies = re.findall(r"cp\.async\.bulk\.tensor.*", compiled(BUILDS[name]).asm["ptx"])
    assert {"L2::cache_hint" in copy for copy in copies} == {evict_first}


def test_only_a_traced_build_reads_the_clock_outside_a_wait_or_uses_atomics_in_a_plain_step(compiled):
    traced = compiled(BUILDS["hopper-traced"])
    assert traced.asm["ptx"].count("%globaltimer") - MASK_CLOCKS > traced.asm["ptx"].count("retry:")
    assert re.search(r"\b(atom|red)\.", instructions(traced))
    assert len(re.findall(r"\b(?:atom|red)\.", instructions(compiled(BUILDS["hopper"])))) == 1  # a penalty's count


# Each case is the options of a build, and a change to one parameter.
ONE_ROW_CHANGES = [
    ({}, {"tile_width": 1024}),
    ({}, {"ring_kib": 128}),
    ({}, {"copy_kib": 8}),
    ({}, {"in_flight_kib": 16}),
    ({}, {"catch_up_kib": 64}),
    ({}, {"programs": 132}),
    ({}, {"warps": 4}),
    ({}, {"keys_per_thread": 4}),
    ({}, {"split_positions": 64}),
    ({}, {"stream_positions": 512}),
    ({}, {"protocol": "counter"}),
    ({}, {"backoff_ns": 32}),
    ({}, {"copies": 2}),
    ({}, {"preload": True}),
    ({"spec": LANEFORMER, "copies": 2}, {"fold": True}),
    ({"spec": LANEFORMER, "copies": 2}, {"grouped": True}),
    ({"ranks": 2}, {"collective": "two-shot"}),
]
UNUSED_IN_A_BATCH = {"fold", "preload", "keys_per_thread", "stream_positions"}  # the tuner doesn't search these there
BATCHED = {"batched": True, "tile_width": 2048, "ring_kib": 192}  # the tiles from which the changes above start
CHANGES = ONE_ROW_CHANGES + [
    (usual | BATCHED, change) for usual, change in ONE_ROW_CHANGES if not UNUSED_IN_A_BATCH & set(change)
]


def each_change(changes, quick=()):
    """Parametrise a test over the changes. Each takes seconds, so all but those named in `quick` are slow."""
    named = {"batched-" * ("batched" in usual) + next(iter(change)): (usual, change) for usual, change in changes}
    return pytest.mark.parametrize(
        ("usual", "change"), [case if name in quick else slow_case(*case) for name, case in named.items()], ids=named
    )


def test_every_parameter_has_a_change_to_test():
    assert {name for _, change in CHANGES for name in change} == {*CHOICES, "programs"} - {"evict_first"}


@each_change(CHANGES, quick=["catch_up_kib"])
def test_every_parameter_changes_the_ir(usual, change):
    assert inlined_ir(hopper(**usual | change)) != inlined_ir(hopper(**usual))


def test_the_ir_is_the_same_for_a_parameter_that_device_code_never_reads():
    """`evict_first` edits the PTX. If it changed the IR, the test above would pass for any parameter."""
    assert inlined_ir(hopper(evict_first=False)) == inlined_ir(hopper())


@each_change([*CHANGES, ({}, {"evict_first": False}), ({"batched": True}, {"evict_first": False})])
def test_every_parameter_changes_the_instructions(compiled, usual, change):
    assert instructions(compiled(hopper(**usual | change))) != instructions(compiled(hopper(**usual)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"programs": 133}, "resident"),
        ({"programs": "128"}, "resident"),
        ({"warps": 8.0}, "warps"),
        ({"ring_kib": 208}, "whole tiles"),
        ({"in_flight_kib": 24}, "whole copies"),
        ({"in_flight_kib": 64}, "between"),
        ({"protocol": "smoke"}, "protocol"),
    ],
)
def test_illegal_configs_say_why(change, cause):
    assert cause in replace(default_config(LLAMA.dims, 132), **change).problem(132)


@pytest.mark.parametrize(
    "change", [{"warps": 16, "keys_per_thread": 4}, {"tile_width": 256, "copy_kib": 4}, {"fold": True}]
)
def test_some_configs_are_illegal_only_in_a_batch(change):
    config = replace(hopper(tile_width=1024).config, **change)
    assert config.problem(132) is None
    assert "a batch or a quantised model needs" in config.problem(132, batched=True)


@pytest.mark.parametrize(
    "change", [{"head_dim": 100}, {"head_dim": 512}, {"layers": 254, "windows": (0,) * 254}, {"vocab": 2**24 + 1}]
)
def test_models_past_the_kernels_limits_are_refused(change):
    assert unsupported(LLAMA.dims) is None
    assert unsupported(replace(LLAMA.dims, **change))


@given(dimensions(), st.integers(1, 160))
def test_the_default_is_legal_on_any_sm_count(dims, sm_count):
    assert default_config(dims, sm_count).problem(sm_count) is None
    assert max(cta_count_choices(dims, sm_count)) == sm_count


@given(dimensions())
def test_the_default_for_a_batch_is_legal_for_any_model(dims):
    placement = on_card("sm_90", replace(LLAMA, dims=dims), batched=True)
    assert HopperBackend.problem(HopperBackend.default_config(placement), placement) is None
