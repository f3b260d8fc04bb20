"""Each feature gives on a real GPU what the reference kernels give on the CPU."""

import pytest
import torch

from support.gpu_features import FEATURES, assert_agrees_with_the_reference

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_agrees_with_the_reference(tmp_path, name):
    assert_agrees_with_the_reference(name, tmp_path, "cuda:0")
