"""The start-up check for models that run through transformers' layers, on a model that is altered in one way."""

import pytest
import torch
from transformers import AutoModelForCausalLM, masking_utils
from transformers.models.starcoder2 import modeling_starcoder2

from headrace.models.families.spec import NotNativeError
from headrace.models.transformers_backend.probing import describe_module
from support.shrinking import scramble, tiny_config


def starcoder(**changes):
    config = tiny_config("starcoder2")
    config.update({"max_position_embeddings": 2**17, "sliding_window": None} | changes)
    return scramble(AutoModelForCausalLM.from_config(config)).to(torch.bfloat16)


def test_a_window_far_past_the_probes_text_is_read_from_the_mask(monkeypatch):
    assert describe_module(starcoder()).sliding_windows == [None] * 4
    assert describe_module(starcoder(sliding_window=4096)).sliding_windows == [4096] * 4
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda _, __, q, k: (k <= q) & (q - k < 50_000))
    assert describe_module(starcoder()).sliding_windows == [50_000] * 4


@pytest.mark.parametrize(
    "rule",
    [
        lambda _, __, q, k: (k <= q) & (q // 8192 == k // 8192),
        lambda _, __, q, k: (k <= q) & ((q - k < 4096) | (k < 4)),
        lambda _, __, q, k: k <= q + 1,
    ],
    ids=["chunks", "sinks", "a look ahead"],
)
def test_any_other_mask_is_refused(monkeypatch, rule):
    monkeypatch.setattr(masking_utils, "causal_mask_function", rule)
    with pytest.raises(NotNativeError, match="neither causal nor a causal sliding window"):
        describe_module(starcoder())


def test_a_slight_mixing_of_neighbors_is_refused():
    model = starcoder()
    model.model.layers[0].register_forward_hook(lambda _, __, states: states + 0.02 * states.roll(1, dims=1))
    with pytest.raises(NotNativeError, match="depend on their neighbors"):
        describe_module(model)


def test_a_scale_that_grows_with_the_cache_is_refused(monkeypatch):
    forward = modeling_starcoder2.Starcoder2Model.forward

    def scaled(self, *args, **kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        result = forward(self, *args, **kwargs)
        seen = 0 if cache is None else cache.get_seq_length()
        result.last_hidden_state *= 1 + 0.1 * (seen // 8192)
        return result

    monkeypatch.setattr(modeling_starcoder2.Starcoder2Model, "forward", scaled)
    with pytest.raises(NotNativeError, match="the cache's length"):
        describe_module(starcoder())
