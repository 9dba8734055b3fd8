import pytest

from kogtune.engine.text.synthetic import SyntheticTokenizer
from tests.engine.structured.walks import Walker


@pytest.fixture(scope="session")
def walker():
    return Walker(SyntheticTokenizer(1000), 1000, [999])
