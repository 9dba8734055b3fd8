"""Tests of the model key. tests/test_released.py pins its exact text."""

import json
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.kernels.dimensions import Delay, Dimensions
from tests.support.quantized import FORMATS

SPEC = read_spec(SHAPES["laneformer-2b"])
ENTRIES = json.loads(SPEC.key)


def entries_with(**changes):
    return json.loads(replace(SPEC, dims=replace(SPEC.dims, **changes)).key)


def changed(value):
    match value:
        case bool():
            return not value
        case int():
            return value + 1
        case tuple():
            return value[::-1]
        case str():
            return "own lane"
    return None


def differences(one, other):
    return [name for name in one | other if one.get(name) != other.get(name)]


def test_a_new_field_of_the_dimensions_or_the_delay_leaves_the_key_unchanged():
    @dataclass(frozen=True)
    class LaterDelay(Delay):
        stride: int = 1

    @dataclass(frozen=True)
    class LaterDimensions(Dimensions):
        sinks: int = 0

    later = LaterDimensions(**vars(SPEC.dims) | {"delay": LaterDelay(**vars(SPEC.dims.delay))})
    assert replace(SPEC, dims=later).key == SPEC.key


@pytest.mark.parametrize("name", ENTRIES)
def test_each_listed_dimension_changes_its_own_entry(name):
    entries = entries_with(**{name: changed(getattr(SPEC.dims, name))})
    assert differences(entries, ENTRIES) == [name]


@pytest.mark.parametrize("name", ENTRIES["delay"])
def test_each_listed_field_of_the_delay_changes_its_own_entry(name):
    delay = SPEC.dims.delay
    entries = entries_with(delay=replace(delay, **{name: changed(getattr(delay, name))}))
    assert differences(entries["delay"], ENTRIES["delay"]) == [name]


LAYER_FORMATS = st.lists(st.sampled_from([None, *FORMATS[:3]]), min_size=15, max_size=15)


@given(LAYER_FORMATS, LAYER_FORMATS)
def test_models_share_a_key_only_if_their_formats_are_the_same(one, other):
    specs = [SPEC.with_formats({"down": layers}) for layers in (one, other)]
    assert [spec.formats["down"] for spec in specs] == [one, other]
    assert (specs[0].key == specs[1].key) == (one == other)
    assert differences(json.loads(specs[0].key), ENTRIES) == ["formats"] * any(one)


@given(LAYER_FORMATS, st.integers(1, 15))
def test_a_stand_in_has_as_many_of_the_models_formats_as_it_can(layers, count):
    formats = SPEC.with_formats({"qkv": layers, "head": [FORMATS[0]]}).with_layers(count).formats
    assert (len(formats["qkv"]), formats["head"], formats["down"]) == (count, [FORMATS[0]], [None] * count)
    assert set(formats["qkv"]) <= set(layers)
    assert len(set(formats["qkv"])) == min(count, len(set(layers)))
