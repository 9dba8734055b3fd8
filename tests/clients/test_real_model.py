"""Runs each recipe in docs/clients.md against SmolLM2-1.7B-Instruct, a download of 3.4 GB."""

import pytest

from tests.clients import recipes
from tests.support.checkpoints import download
from tests.support.servers import in_a_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Serve the model as the page does. Its generation config makes it greedy, and most CPUs are faster in float32."""
    folder, store = download("HuggingFaceTB/SmolLM2-1.7B-Instruct"), tmp_path_factory.mktemp("store") / "store.duckdb"
    small = "--device", "cpu", "--dtype", "float32", "--max-batch", 1, "--max-context", 2048, "--db", store
    with in_a_process(folder, "--name", recipes.NAME, "--chat-template", recipes.TEMPLATE, *small) as served:
        yield served


@pytest.mark.parametrize("client", recipes.RECIPES)
def test_a_client_makes_a_round_trip_and_gets_a_typed_result(client, served, tmp_path):
    answer, typed = recipes.run(recipes.whole(client), served.url, tmp_path, timeout_s=900)
    assert "18 degrees" in answer  # only the tool knows this
    assert "tool_call" not in answer
    assert typed == "Weather(city='Paris', celsius=18)"
