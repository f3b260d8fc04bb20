"""8-bit weights and the FP8 cache, against transformers."""

import pydoc_data.topics

import numpy as np
import pytest
import torch

from headrace import StartupError
from headrace_kernels import ops
from headrace_kernels.backends import open_kernels
from headrace_kernels.quantization import quantize
from headrace_kernels.trial import Sizes, Trial
from support.checkpoints import SMOLLM, random_ids, reference_logits, reference_of, tokenizer_of, write_tiny
from support.library import open_executor

CUDA = pytest.mark.slow


def logits_of(model, prompt, **options):
    with open_executor(model, max_batch_size=1, **options) as executor:
        return torch.tensor(executor.generate(prompt, max_tokens=1, return_context_logits=True).context_logits[:-1])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("form", "scheme", "allowed"),
    [
        ("reference", "int8", 1e-5),
        pytest.param("cuda", "int8", 1e-5, marks=CUDA),
        # These round the inputs too.
        ("cpu", "int8", 0.05),
        ("reference", "fp8", 0.25),
        pytest.param("cuda", "fp8", 0.25, marks=CUDA),
    ],
)
def test_logits_are_those_of_transformers_with_the_same_rounded_weights(tmp_path, family, form, scheme, allowed):
    model, prompt = write_tiny(tmp_path, family), random_ids(40, seed=0)
    got = logits_of(model, prompt, kernels=form, quantization=scheme)
    with torch.no_grad():
        for name, weight in reference_of(model).named_parameters():
            if weight.ndim == 2 and "wpe" not in name:
                matrix = weight.T if ".h." in name else weight
                codes, (steps, offsets) = quantize(matrix, scheme)
                matrix.copy_(codes.float() * steps[:, None] + offsets[:, None])
    wanted = reference_logits(model, prompt[:1], prompt[1:])
    assert (got - wanted).norm() / wanted.norm() < allowed


@pytest.mark.parametrize("form", ["reference", pytest.param("cuda", marks=CUDA)])
def test_an_fp8_cache_stays_near_transformers(tiny, form):
    prompt = random_ids(40, seed=0)
    wanted = reference_logits(tiny, prompt[:1], prompt[1:])
    assert 1e-3 < (logits_of(tiny, prompt, kernels=form, kv_cache_dtype="fp8") - wanted).norm() / wanted.norm() < 0.15


@pytest.mark.slow
def test_int8_costs_under_two_percent_of_perplexity():
    text = tokenizer_of(SMOLLM).encode(pydoc_data.topics.topics["assignment"])[:1000]
    with open_executor(SMOLLM, device="cpu", quantization="int8") as executor:
        scores = executor.generate(text, max_tokens=0, prompt_logprobs=0).prompt_scores
    wanted = torch.nn.functional.cross_entropy(reference_logits(SMOLLM, text[:1], text[1:]), torch.tensor(text[1:]))
    assert np.exp(-np.mean([place.chosen.logprob for place in scores]) - float(wanted)) < 1.02


def test_a_huge_activation_spoils_only_its_group_and_a_nan_is_kept():
    kernels = open_kernels("cpu", torch.device("cpu"), torch.float32)
    trial = Trial(kernels, Sizes(128, 1, 1, 16, 16))
    x, out, matrix = trial.buffer(128), trial.buffer(32), trial.random(32, 128)
    matrix[:, :32], matrix[:, 32:34] = 0, torch.tensor([-5.0, 5.0 * 127 / 128])  # so that 0 has a code
    x.copy_(trial.random(*x.shape))
    x[1], x[1, 0], x[2, 70] = x[0], 1000, torch.nan
    program = kernels.build([ops.Linear(x, out, kernels.pack_quantized(matrix, "int8"))], trial.batch)
    program.run((3, 3, 3))
    kernels.close()
    assert (out[:2] - x[:2] @ matrix.T).abs().max() < 0.02 * out[0].abs().max()
    assert out[2].isnan().all()


def test_blocks_of_other_weights_are_not_read_from_storage(tiny, tmp_path):
    def cached(**options):
        with open_executor(tiny, device="cpu", storage=tmp_path, storage_prefetch_policy="wait", **options) as executor:
            return executor.generate(random_ids(40, seed=0), max_tokens=1).num_cached_tokens

    assert [cached(), cached(quantization="int8"), cached(quantization="int8")] == [0, 0, 32]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "fp8"}, "quantization is fp8, which needs a GPU .*; use int8"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype is fp8, which needs a GPU"),
        ({"deterministic": True, "kernels": "reference"}, "the reference kernels cannot be deterministic"),
        ({"deterministic": True, "kernels": "cuda", "speculation": "lookahead"}, "cannot go with lookahead"),
    ],
)
def test_what_a_form_cannot_do_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(tiny, device="cpu", **options)
