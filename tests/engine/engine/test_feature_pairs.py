"""Features compose: every pair gives the same answer alone as under chunking, tiers, preemption and drafts."""

import itertools

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

from support import processors
from support.adapters import write_adapter
from support.checkpoints import GPT2, edit_json, random_ids, write_tiny
from support.encoders import as_file, picture, random_rows, write_encoder, write_encoder_decoder, write_vision_model
from support.families import MECHANISMS
from support.heads import Eagle3, Mtp
from support.library import open_executor, preemptions, request, run_together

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
    "adapter": {"lora_name": "a"},
    "other adapter": {"lora_name": "b"},
    "prompt table": {"prompt_embedding_table": random_rows(1, 48)},
    "image": {"images": [as_file(picture(0))]},
    "routes": {"return_routed_experts": True},
    "embedding": {"embed": True},
    "decoder prompt": {"decoder_prompt": [1, *random_ids(40, seed=1), *[257, 262] * 6], "return_encoder_output": True},
}
APPLY_TO = {
    "image": ["llava"],
    "routes": [
        "llava",
        "llama4_text",
        "gpt_oss",
        "glm4_moe",
        "granitemoehybrid",
        "glm_moe_dsa",
        "deepseek_v3",
        "gemma4_text",
        "qwen4_moe_text",
    ],
    "decoder prompt": ["t5", "whisper"],
}
"""That LLaVA's language model has experts."""
LACKING = {"t5": ("session", "embedding"), "whisper": ("session", "embedding", "prompt table")}
WITHOUT_TABLES = ("gemma4_text", "qwen4_moe_text")
SCRIPT = {
    "is_multilingual": True,
    "lang_to_id": {"en": 300, "de": 301},
    "task_to_id": {"transcribe": 302},
    "no_timestamps_token_id": 303,
    "suppress_tokens": [302, 303],
}

_WITH_EMBEDDING = {"embedding", "priority", "adapter", "other adapter", "prompt table", "image"}
REFUSED = {
    "beams": {"sampling", "top-p decay", "n", "best_of", "client draft"},  # `n` alone works; here it comes with a seed
    "routes": {"n", "best_of", "beams", "session", "client draft"},
    "session": {"prompt table", "image"},
    "image": {"prompt table"},
    "embedding": FEATURES.keys() - _WITH_EMBEDDING,
}
WINDOWED = {"max_attention_window": [40, 512], "sink_token_length": 4, "kv_cache_dtype": "int8", "quantization": "int8"}
SIZES = {"vocab_size": 50257, "tie_word_embeddings": True}


def write_model(folder, family):
    """Returns its class, and the id that stands for a table's row. An image's is the one before."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    if family == "llava":
        tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
        write_vision_model(folder, family, tokenizer, model_type="mixtral", num_local_experts=4, num_key_value_heads=1)
        return AutoModelForImageTextToText, len(tokenizer)
    tokenizer.save_pretrained(folder)
    if family in LACKING:
        write_encoder_decoder(folder, family, **SIZES)
        edit_json(folder / "generation_config.json", **SCRIPT if family == "whisper" else {})
        return AutoModelForSpeechSeq2Seq if family == "whisper" else AutoModelForSeq2SeqLM, len(tokenizer)
    settings = MECHANISMS.get(family, {"family": family, "sliding_window": 45})
    if family == "qwen3_5_text":
        settings = settings | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    write_tiny(folder, **settings | SIZES | {"hidden_size": 48, "head_dim": 8, "vocab_size_per_layer_input": 50257})
    return AutoModelForCausalLM, len(tokenizer)


def write_head(folder, speculation):
    """A random head is right now and then, since it samples with the same noise, or guesses the tokens with a bias."""
    if speculation == "mtp":
        Mtp(folder)
    elif speculation == "eagle3":
        Eagle3(folder, folder / "head", "speculators", token_ids=[257, 262])
    elif speculation == "medusa":
        (folder / "head").mkdir()
        projection = torch.zeros(SIZES["vocab_size"], 48)
        projection[257] = 1
        projection[262] = -1
        save_file({f"{head}.0.weight": projection.clone() for head in range(2)}, folder / "head/model.safetensors")


def outcome(response):
    if (result := response.result) is None:
        return response.error_msg
    arrays = result.embedding, result.encoder_output, result.routed_experts
    return result.completions, result.prompt_scores, [one if one is None else one.tolist() for one in arrays]


@pytest.mark.parametrize(
    ("family", "speculation", "memory"),
    [
        ("llava", "auto", {}),
        pytest.param("qwen3_5_text", "mtp", {"overlap": False}, marks=pytest.mark.slow),
        *(
            pytest.param(*one, marks=pytest.mark.slow)
            for one in (
                ("gemma2", "lookahead", WINDOWED),
                ("llama4_text", "draft", {}),
                ("mistral", "eagle3", {}),
                ("t5", "ngram", {}),
            )
        ),
        *(
            pytest.param(*one, marks=pytest.mark.sweep)
            for one in (
                ("llama", "lookahead", {"tensor_parallel": 2, "pipeline_parallel": 2}),
                ("gpt_oss", "lookahead", WINDOWED),
                ("whisper", "ngram", {}),
                ("llama", "medusa", {}),
                ("llava", "ngram", {}),
                ("gemma2", "eagle3", WINDOWED),
                ("llama", "eagle3", {"overlap": False}),
                ("qwen3_5_text", "mtp", {}),
                ("deepseek_v3", "mtp", {"tensor_parallel": 2}),
                ("glm4_moe", "lookahead", WINDOWED),
                ("granitemoehybrid", "ngram", WINDOWED),
                ("lfm3", "ngram", {"pipeline_parallel": 2}),
                ("deepseek_v3", "draft", {"tensor_parallel": 2}),
                ("glm_moe_dsa", "lookahead", {"kv_cache_dtype": "int8", "quantization": "int8"}),
                ("gemma4_text", "lookahead", {"pipeline_parallel": 2}),
                ("qwen4_moe_text", "ngram", {}),
                ("ministral3", "ngram", WINDOWED),
                ("olmo3", "lookahead", {"tensor_parallel": 2}),
            )
        ),
    ],
)
def test_every_pair(tmp_path, family, speculation, memory):
    (kind, row_id), lacking = (
        write_model(tmp_path, family),
        LACKING.get(family, ["prompt table"] * (family in WITHOUT_TABLES)),
    )
    write_head(tmp_path, speculation)
    names = [name for name in FEATURES if family in APPLY_TO.get(name, [family]) and name not in lacking]
    pairs = list(itertools.combinations_with_replacement(names, 2))
    targets = (
        r".*(SelfAttention\.q|EncDecAttention\.v|encoder_attn\.k_proj|(language_|^)model\.layers.*([qv]|kv_b)_proj)"
    )
    lora = {name: write_adapter(tmp_path / name, tmp_path, ord(name), kind, target_modules=targets) for name in "ab"}
    common = {"device": "cpu", "logits_processors": processors.REGISTERED, "lora": lora} | memory

    def asking(pair, **more):
        special = [row_id] * ("prompt table" in pair) + [row_id - 1] * ("image" in pair)
        prompt = special + random_ids(40, seed=0) + [257, 262] * 6
        options = FEATURES[pair[0]] | FEATURES[pair[1]] | more
        if family == "whisper":
            prompt, options["encoder_input_features"] = [], random_rows(80, 8)
        return request(prompt, **options | {"max_tokens": None if "embedding" in pair else 16})

    with open_executor(tmp_path, **common) as executor:
        ids = (executor.enqueue_request(asking(pair, cache_salt=str(index))) for index, pair in enumerate(pairs))
        alone = [outcome(executor.await_responses(request_id)[0]) for request_id in ids]
    refused = [pair for pair in pairs if pair[0] in REFUSED.get(pair[1], ()) or pair[1] in REFUSED.get(pair[0], ())]
    assert [pair for pair, one in zip(pairs, alone, strict=True) if isinstance(one, str)] == refused
    stress = {
        "kv_cache_tokens": 384,
        "max_num_tokens": 19,
        "speculation": speculation,
        "draft_model": {"draft": tmp_path, "eagle3": tmp_path / "head", "medusa": tmp_path / "head"}.get(speculation),
        "adaptive_drafts": speculation == "auto",
        "max_draft_tokens": 11 if speculation in ("auto", "ngram", "lookahead") else 3,
        "overlap": True,
        "host_cache_bytes": "200KB",
        "storage": tmp_path / "storage",
        "max_loras": 1,
        "iter_stats_max_iterations": 10**5,
    }
    with open_executor(tmp_path, **stress | common) as executor:
        responses = [one for (one,) in executor.await_responses(executor.enqueue_requests(list(map(asking, pairs))))]
        assert preemptions(executor) > 0
    assert [pair for pair, one, response in zip(pairs, alone, responses, strict=True) if outcome(response) != one] == []
    results = [response.result for response in responses if response.result]
    assert min(sum(one.num_cached_tokens for one in results), sum(one.drafts.num_accepted for one in results)) > 0


def test_every_pair_of_an_encoder(tmp_path):
    write_encoder(tmp_path)
    lora = {
        name: write_adapter(tmp_path / name, tmp_path, ord(name), AutoModel, target_modules=["value"]) for name in "ab"
    }
    features = [FEATURES[name] for name in ("priority", "adapter", "other adapter")]
    features += [{"dimensions": 9}, {"normalize": True}, {"token_type_ids": [0, 1] * 20}]
    pairs = itertools.combinations_with_replacement(features, 2)
    requests = [request(random_ids(40, seed), **one | other) for seed, (one, other) in enumerate(pairs)]
    with open_executor(tmp_path, device="cpu", lora=lora, max_loras=1, overlap=True, quantization="int8") as executor:
        alone = [run_together(executor, [one])[0].embedding.tolist() for one in requests]
        assert [result.embedding.tolist() for result in run_together(executor, requests)] == alone
