"""Models that the paged cache cannot serve run on transformers' own cache, one sequence at a time."""

import pytest
import torch
import transformers

from headrace import ExecutorConfig, RequestError, StartupError
from headrace.models.loading import open_model
from support.checkpoints import assert_close, assert_greedy, logits_of, random_ids, reference_logits
from support.encoders import as_file, picture, random_rows
from support.library import open_executor, request, run_together
from support.shrinking import scramble, tiny_config, write_shrunk

PROMPT = random_ids(50, seed=0)
SCORED = {"max_tokens": 6, "ignore_eos": True, "return_generation_logits": True}
LIMITS = {"dtype": "float32", "max_num_tokens": 16, "max_batch_size": 4}


@pytest.fixture(scope="module")
def bamba(tmp_path_factory):
    return write_shrunk(tmp_path_factory.mktemp("bamba"), "bamba")


@pytest.fixture(scope="module")
def executor(bamba):
    with open_executor(bamba, speculation="ngram", overlap=True, **LIMITS) as executor:
        yield executor


def test_forks_drafts_and_prompt_logprobs_follow_transformers(executor, bamba):
    ways = [
        {"n": 2, "temperature": 1.0, "seed": 0},
        {"allowed_token_ids": [5, 6], "max_tokens": 30, "temperature": 5.0, "seed": 0},
        {"prompt_logprobs": 0},
    ]
    forked, drafted, scored = run_together(executor, [request(PROMPT, **SCORED | way) for way in ways])
    for completion in forked.completions:
        logits = [place.logits for place in completion.scores]
        assert_close(logits, reference_logits(bamba, PROMPT, completion.token_ids))
    assert 0 < drafted.drafts.num_accepted < drafted.drafts.num_drafted
    assert_close(logits_of(drafted), reference_logits(bamba, PROMPT, drafted.token_ids))
    wanted = reference_logits(bamba, PROMPT[:1], PROMPT[1:]).log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert_close([place.chosen.logprob for place in scored.prompt_scores], wanted)


def test_a_prompt_that_comes_again_is_computed_again(executor, bamba):
    for _ in range(2):
        result = executor.generate(PROMPT, **SCORED)
        assert result.num_cached_tokens == 0
        assert_greedy(bamba, PROMPT, result.token_ids)


@pytest.mark.parametrize(
    "options",
    [{"return_hidden_states": True}, {"prompt_embedding_table": random_rows(1, 64)}, {"embed": True}],
    ids=lambda options: next(iter(options)),
)
def test_what_needs_the_models_insides_is_refused(executor, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        executor.generate(PROMPT, **options)


def test_options_of_the_paged_cache_are_refused(bamba):
    with pytest.raises(
        StartupError, match="kv_cache_dtype cannot be applied to a model whose cache transformers keeps"
    ):
        open_executor(bamba, kv_cache_dtype="int8")


def test_the_size_of_the_cache_is_measured(bamba):
    """Two layers have keys and values, each with two heads of 16 float32 values."""
    assert open_model(str(bamba), ExecutorConfig().load_config).spec.own_cache.token_bytes == 2 * 2 * 2 * 16 * 4


def test_a_model_whose_tokens_see_later_ones_is_refused(tmp_path):
    config = tiny_config("electra")
    config.is_decoder = False
    scramble(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"'electra'.* since its tokens see later ones"):
        open_executor(tmp_path)


@pytest.mark.lengthy
@torch.no_grad()
def test_the_language_model_under_a_tower_that_has_no_family(tmp_path):
    config = tiny_config("got_ocr2")
    model = scramble(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    model.save_pretrained(tmp_path)
    with open_executor(tmp_path, **LIMITS) as executor:
        result = executor.generate(PROMPT, **SCORED)
        with pytest.raises(RequestError, match="image"):
            executor.generate(PROMPT, images=[as_file(picture(0))])
    assert_close(logits_of(result), model(torch.tensor([PROMPT + result.token_ids])).logits[0, len(PROMPT) - 1 : -1])


def test_a_cache_that_loses_its_state_between_chunks_is_found_in_16_bits_too(tmp_path):
    """Mamba's layers start a chunk from an empty state, whose effect here is smaller than bfloat16's rounding."""
    write_shrunk(tmp_path, "mamba", torch.bfloat16)
    model = open_model(str(tmp_path), ExecutorConfig().load_config)
    assert (model.spec.own_cache.stepping.mode, model.dtype) == ("tokens", torch.bfloat16)
    with open_executor(tmp_path, **LIMITS) as executor:
        result = executor.generate(PROMPT, **SCORED)
    assert_close(logits_of(result), reference_logits(tmp_path, PROMPT, result.token_ids))
