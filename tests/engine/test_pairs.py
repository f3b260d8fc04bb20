"""Features compose: every pair gives the same answer alone as under chunking, tiers, preemption and drafts."""

import itertools

import pytest

from support import processors
from support.checkpoints import GPT2, random_ids, tokenizer_of, write_tiny
from support.library import open_executor, preemptions, request

FEATURES = {
    "sampling": {"temperature": 1.2, "top_k": 30, "seed": 3},
    "top-p decay": {"top_p": 0.9, "top_p_decay": 0.8, "seed": 4},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
    "n": {"n": 2, "temperature": 1.2, "seed": 5},
    "best_of": {"best_of": 3, "temperature": 1.2, "seed": 6},
    "beams": {"beam_width": 3},
    "bias": {"logit_bias": {257: 30, 262: 30}},
    "allowed ids": {"allowed_token_ids": list(range(64, 300))},
    "n-gram ban": {"no_repeat_ngram_size": 3},
    "bad words": {"bad_words": ["e a", "z"]},
    "stop strings": {"stop": ["q", "the the"], "min_tokens": 4},
    "processor": {"logits_processors": ["only_even"]},
    "grammar": {"structured_outputs": {"regex": "[a-z ]{1,200}"}},
    "log-probs": {"logprobs": 2, "return_entropy": True},
    "prompt log-probs": {"prompt_logprobs": 1, "prompt_logprobs_start": 36},
    "priority": {"priority": -1},
    "salt and retention": {"cache_salt": "a", "retention_ranges": [{"end": 32, "priority": 80}]},
    "session": {"open_session": True},
    "client draft": {"draft_token_ids": [257, 262, 257]},
}
REFUSED = {frozenset(("beams", other)) for other in ("sampling", "top-p decay", "n", "best_of", "client draft")}
"""`n` alone works with beams; here it comes with a seed."""


WINDOWED = {"max_attention_window": [40, 512], "sink_token_length": 4, "kv_cache_dtype": "int8", "quantization": "int8"}


@pytest.mark.parametrize(
    ("speculation", "memory"),
    [("ngram", {}), *(pytest.param(*one, marks=pytest.mark.slow) for one in (("lookahead", WINDOWED), ("draft", {})))],
)
def test_every_pair(tmp_path, speculation, memory):
    write_tiny(tmp_path, vocab_size=50257, tie_word_embeddings=True)
    tokenizer_of(GPT2).save_pretrained(tmp_path)
    pairs = list(itertools.combinations_with_replacement(FEATURES, 2))
    prompt = random_ids(40, seed=0) + [257, 262] * 6
    requests = [request(prompt, max_tokens=16, **FEATURES[one] | FEATURES[other]) for one, other in pairs]
    common = {"device": "cpu", "logits_processors": processors.REGISTERED} | memory

    def outcome(response):
        return response.error_msg or (response.result.completions, response.result.prompt_scores)

    def uncached(index, one):
        return request(one.prompt, **one.sampling_config.changed() | {"cache_salt": str(index)})

    with open_executor(tmp_path, **common) as executor:
        ids = (executor.enqueue_request(uncached(*one)) for one in enumerate(requests))
        alone = [outcome(executor.await_responses(request_id)[0]) for request_id in ids]
    assert {frozenset(pair) for pair, one in zip(pairs, alone, strict=True) if isinstance(one, str)} == REFUSED
    stress = {
        "kv_cache_tokens": 384,
        "max_num_tokens": 19,
        "speculation": speculation,
        "draft_model": tmp_path if speculation == "draft" else None,
        "overlap": True,
        "host_cache_bytes": "200KB",
        "storage": tmp_path / "storage",
        "iter_stats_max_iterations": 10**5,
    }
    with open_executor(tmp_path, **stress, **common) as executor:
        responses = [response for (response,) in executor.await_responses(executor.enqueue_requests(requests))]
        assert preemptions(executor) > 0
    assert [pair for pair, one, response in zip(pairs, alone, responses, strict=True) if outcome(response) != one] == []
    results = [response.result for response in responses if response.result]
    assert min(sum(one.num_cached_tokens for one in results), sum(one.drafts.num_accepted for one in results)) > 0
