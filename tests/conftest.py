import os

import pytest
import torch

from support import checkpoints

# Read when the kernels are imported, here and in the servers that tests start.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama without a tokenizer."""
    return checkpoints.write_tiny(tmp_path_factory.mktemp("tiny"))
