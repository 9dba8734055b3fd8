"""The Hopper kernel's compiled code and its configs, as far as they can be checked with no GPU."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.kernels.common.build import unsupported
from kogtune.kernels.common.parameters import cta_count_choices
from kogtune.kernels.hopper.config import default_config
from tests.kernels.builds import BUILDS, LANEFORMER, LLAMA, cases, hopper, inlined_ir
from tests.support.builds import dimensions, instructions, spilled_bytes

SHARED_BYTES = 227 * 1024


@pytest.mark.parametrize("build", cases({shape: hopper(read_spec(config)) for shape, config in SHAPES.items()}))
def test_every_shape_compiles_for_sm_90_and_fits_an_sm(compiled, build):
    kernel = compiled(build)
    assert kernel.metadata.target.arch == 90
    assert kernel.metadata.shared <= SHARED_BYTES
    assert kernel.metadata.launch_cooperative_grid
    assert spilled_bytes(kernel) <= 128


@pytest.mark.parametrize("name", [name for name in BUILDS if "hopper" in name])
def test_every_listed_build_fits_in_shared_memory(compiled, name):
    """The tightest fits are "hopper-ragged" and "hopper-widest", which have the largest ring."""
    assert compiled(BUILDS[name]).metadata.shared <= SHARED_BYTES


@pytest.mark.parametrize(
    "build",
    cases(
        {name: BUILDS[name] for name in ("hopper-local-lanes", "hopper-8-ranks", "hopper-two-shot")}
        | {"default-local-lanes": hopper(LANEFORMER)}
    ),
)
def test_lanes_use_system_scope_between_ranks_only_and_bound_every_wait(compiled, build):
    ptx = compiled(build).asm["ptx"]
    assert ("ld.relaxed.sys" in ptx) == (ptx.count("st.relaxed.sys") > 1) == (build.sharding.ranks > 1)  # 1: the token
    assert ptx.count("retry:") == ptx.count("%globaltimer") > 0


def test_polls_are_scoped_and_bounded(compiled):
    ptx = compiled(BUILDS["hopper"]).asm["ptx"]
    assert "ld.relaxed.gpu.global.v4.b32" in ptx
    assert ptx.count("fence.acq_rel.gpu") == ptx.count("fence.proxy.async.global") == 2
    assert ptx.count("retry:") == ptx.count("%globaltimer") > 0


def test_words_and_the_hosts_token_are_published_with_relaxed_stores(compiled):
    ptx = compiled(BUILDS["hopper"]).asm["ptx"]
    assert not re.search(r"st\.global\.(cg|wt)", ptx)
    assert len(re.findall(r"st\.relaxed\.gpu\S* \[ %", ptx)) >= 8  # the waits' stores to the abort flag have no space
    assert ptx.count("st.relaxed.sys") == 1


def test_a_proxy_fence_separates_a_stages_reads_from_its_refill(compiled):
    """Either every consumer fences before it frees a stage, or the producer fences before it fills one."""
    ptx = compiled(BUILDS["hopper"]).asm["ptx"]
    letters = {
        "ld.shared.v4": "r",
        "fence.proxy.async.shared": "f",
        "mbarrier.arrive.shared": "a",
        "cp.async.bulk": "c",
    }
    order = "".join(letters[it] for it in re.findall("|".join(map(re.escape, letters)), ptx))
    assert order.count("fa") == order.count("a") > 0 or 2 * order.count("fc") == order.count("c") > 0  # 2 to a tile


def test_the_launcher_is_given_each_matrixs_descriptor_as_its_own_argument(compiled):
    kernel = compiled(build := BUILDS["hopper"])
    descriptors = [it for it in kernel.src.signature.values() if isinstance(it, str) and it.startswith("tensordesc")]
    assert len(descriptors) == len(kernel.metadata.tensordesc_meta) == len(build.plan.matrices) + 2  # keys and values


@pytest.mark.parametrize(("name", "evict_first"), [("hopper", True), ("hopper-traced", False)])
def test_evict_first_puts_a_cache_hint_on_every_tma_copy(compiled, name, evict_first):
    copies = re.findall(r"cp\.async\.bulk\.tensor.*", compiled(BUILDS[name]).asm["ptx"])
    assert {"L2::cache_hint" in copy for copy in copies} == {evict_first}


def test_only_a_traced_build_reads_the_clock_outside_a_wait_or_uses_atomics(compiled):
    traced = compiled(BUILDS["hopper-traced"])
    assert traced.asm["ptx"].count("%globaltimer") > traced.asm["ptx"].count("retry:")
    assert re.search(r"\b(atom|red)\.", instructions(traced))
    assert not re.search(r"\b(atom|red)\.", instructions(compiled(BUILDS["hopper"])))


# Each case is the options of a build, and a change to one parameter.
CHANGES = [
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
    ({"spec": LANEFORMER, "copies": 2}, {"fold": True}),
    ({"spec": LANEFORMER, "copies": 2}, {"grouped": True}),
    ({"ranks": 2}, {"collective": "two-shot"}),
]


def each_change(changes):
    return pytest.mark.parametrize(("usual", "change"), changes, ids=[next(iter(change)) for _, change in changes])


@each_change(CHANGES)
def test_every_parameter_changes_the_ir(usual, change):
    assert inlined_ir(hopper(**usual, **change)) != inlined_ir(hopper(**usual))


def test_the_ir_is_the_same_for_a_parameter_that_device_code_never_reads():
    """`evict_first` edits the PTX. If it changed the IR, the test above would pass for any parameter."""
    assert inlined_ir(hopper(evict_first=False)) == inlined_ir(hopper())


@pytest.mark.slow
@each_change([*CHANGES, ({}, {"evict_first": False})])
def test_every_parameter_changes_the_instructions(compiled, usual, change):
    assert instructions(compiled(hopper(**usual, **change))) != instructions(compiled(hopper(**usual)))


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


@pytest.mark.parametrize("change", [{"head_dim": 100}, {"head_dim": 512}, {"layers": 254}, {"vocab": 2**24 + 1}])
def test_models_past_the_kernels_limits_are_refused(change):
    assert unsupported(LLAMA.dims) is None
    assert unsupported(replace(LLAMA.dims, **change))


@given(dimensions(), st.integers(1, 160))
def test_the_default_is_legal_on_any_sm_count(dims, sm_count):
    assert default_config(dims, sm_count).problem(sm_count) is None
    assert max(cta_count_choices(dims, sm_count)) == sm_count
