"""The list of full builds, which bounds the time that `make test` spends compiling."""

import pytest

from tests.kernels.builds import BUILDS, MAX_BUILDS, hopper
from tests.support.builds import CARDS


def test_the_list_is_within_its_cap_and_has_no_build_twice():
    assert len(set(BUILDS.values())) == len(BUILDS) <= MAX_BUILDS


def test_the_list_covers_every_card():
    assert {build.machine.architecture for name, build in BUILDS.items() if "hopper" not in name} == set(CARDS)


def test_a_fast_test_cannot_compile_an_unlisted_build(compiled):
    with pytest.raises(AssertionError, match="mark the test slow"):
        compiled(hopper(warps=4))
