"""Finding a layer among a module's layers, whatever pattern they follow."""

from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from kogtune.kernels.common.layer_sets import _patterns


@given(st.sets(st.integers(0, 40), min_size=1))
@example({*range(3, 64, 4), 64})
def test_the_patterns_spell_out_the_layers_in_order(layers):
    patterns = _patterns(SimpleNamespace(layers=sorted(layers)))
    spelled = [
        first + period * turn + at
        for first, length, period, turns in patterns
        for turn in range(turns)
        for at in range(length)
    ]
    assert spelled == sorted(layers)


def test_a_periodic_model_needs_one_pattern_for_each_mixer():
    assert _patterns(SimpleNamespace(layers=range(3, 64, 4))) == ((3, 1, 4, 16),)
    assert _patterns(SimpleNamespace(layers=[it for it in range(64) if it % 4 < 3])) == ((0, 3, 4, 16),)
