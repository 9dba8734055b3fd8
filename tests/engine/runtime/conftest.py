import pytest

from tests.support.schedulers import Harness


@pytest.fixture
def harness_with(request):
    """`harness_with(max_batch=8)` returns a scheduler over a fake backend, which is closed after the test."""

    def make(**options):
        request.addfinalizer((harness := Harness(**options)).scheduler.close)
        return harness

    return make
