"""Under transformers' layers, linear layers and experts run on Headrace's packed matrices."""

import pytest
import torch

from headrace.models.layers.loader import WeightLoader
from headrace.models.transformers_backend.modules import place_language_model
from headrace_kernels.backends import open_kernels
from support.checkpoints import assert_close, logits_of, random_ids, reference_logits
from support.library import open_executor
from support.shrinking import write_shrunk


@pytest.mark.parametrize(("model_type", "form"), [("olmoe", "cpu"), ("bamba", "reference")])
def test_int8_changes_the_logits_only_a_little(tmp_path, model_type, form):
    write_shrunk(tmp_path, model_type)
    prompt = random_ids(4, seed=0)
    with open_executor(tmp_path, quantization="int8", kernels=form) as executor:
        result = executor.generate(prompt, max_tokens=2, ignore_eos=True, return_generation_logits=True)
    wanted = reference_logits(tmp_path, prompt, result.token_ids)
    assert 1e-3 < (logits_of(result) - wanted).abs().max() / wanted.abs().max() < 0.1


@torch.no_grad()
def test_a_packed_weight_can_still_be_used_as_a_tensor():
    linear = torch.nn.Linear(40, 70)
    x = torch.randn(2, 600, 40)
    weight, wanted = linear.weight.clone(), linear(x)
    kernels = open_kernels("cpu", torch.device("cpu"), torch.float32)
    (packed,) = place_language_model(linear, WeightLoader({}, kernels))
    assert (packed.outputs, linear.weight.shape, linear.weight.dtype) == (70, weight.shape, torch.float32)
    assert_close(linear(x), wanted)
    assert_close(torch.nn.functional.linear(x, linear.weight, linear.bias), wanted)
    assert linear(x[:, :0]).shape == (2, 0, 70)
    assert "unpacked" not in vars(linear.weight.matrix)
    assert torch.equal(linear.weight[3:].T * 2, weight[3:].T * 2)
    kernels.close()
