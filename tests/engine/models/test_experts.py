"""What a mixture of experts reports. Its logits are checked with the other families'."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import RequestError
from support.checkpoints import assert_close, logits_of, random_ids, tokenizer_of, write_tiny
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mixtral"), "mixtral", num_local_experts=5, num_experts_per_tok=2)


@torch.no_grad()
def logits_and_routes(model, token_ids):
    routes, model = [], AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for router in (module for module in model.modules() if type(module).__name__.endswith("TopKRouter")):
        router.register_forward_pre_hook(
            lambda router, inputs: routes.append((inputs[0] @ router.weight.T).topk(router.top_k).indices)
        )
    return model(torch.tensor([token_ids])).logits[0], torch.stack(routes, 1).numpy()


@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
def test_routes_are_transformers_and_add_up_to_the_load(mixtral, form):
    prompts = [random_ids(36, 0), random_ids(36, 0), [5]]
    with open_executor(mixtral, kernels=form, max_num_tokens=30, max_batch_size=4) as executor:
        asked = {"max_tokens": 3, "ignore_eos": True, "return_routed_experts": True}
        results = run_together(executor, [request(prompt, **asked) for prompt in prompts])
        load = executor.get_expert_load()
    for prompt, result in zip(prompts, results, strict=True):
        assert np.array_equal(result.routed_experts, logits_and_routes(mixtral, prompt + result.token_ids[:-1])[1])
    routes = np.concatenate([result.routed_experts for result in results])
    assert load.tolist() == [np.bincount(routes[:, layer].ravel(), minlength=5).tolist() for layer in range(2)]


def test_routes_are_refused_where_there_are_none_or_several(mixtral, tiny):
    for model, options, message in (
        (tiny, {}, "needs a mixture of experts"),
        (mixtral, {"n": 2}, "n cannot be combined"),
    ):
        with open_executor(model) as executor, pytest.raises(RequestError, match=message):
            executor.generate([5], return_routed_experts=True, **options)


@pytest.mark.large
def test_granite_gives_transformers_logits_and_routes():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompt = tokenizer_of(name).encode("The capital of France is")
    with open_executor(name, dtype="float32") as executor:
        result = executor.generate(prompt, max_tokens=12, return_generation_logits=True, return_routed_experts=True)
    logits, routes = logits_and_routes(name, prompt + result.token_ids[:-1])
    assert_close(logits_of(result), logits[len(prompt) - 1 :])
    assert np.array_equal(np.sort(result.routed_experts), np.sort(routes))
    assert "Paris" in result.text
