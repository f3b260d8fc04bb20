import pytest

from support.checkpoints import write_speaking
from support.library import open_executor


@pytest.fixture(scope="session")
def speaking(tmp_path_factory):
    return write_speaking(tmp_path_factory.mktemp("speaking"), max_position_embeddings=2**15)


@pytest.fixture(scope="module")
def single(speaking):
    """One device, whose tokens every layout must give."""
    with open_executor(speaking, threads=1) as executor:
        yield executor
