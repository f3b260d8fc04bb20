"""The other servers' settings for speculative decoding become Headrace's."""

from pathlib import Path

import pytest

from headrace_triton.configs.translation import translate_settings
from headrace_triton.dialects.catalog import DIALECTS

HEAD = {"draft_model": "org/head", "max_draft_tokens": 3}


@pytest.mark.parametrize(
    ("dialect", "section", "options"),
    [
        ("vllm", {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3}, HEAD),
        ("vllm", {"model": "org/head", "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1}, HEAD),
        ("vllm", {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, {"max_draft_tokens": 2}),
        ("vllm", {"method": "ngram", "prompt_lookup_max": 4}, {"speculation": "ngram"}),
        ("vllm", {"method": "eagle", "model": "org/head", "num_speculative_tokens": 3}, {}),
        ("llm_api", {"decoding_type": "Eagle", "speculative_model_dir": "org/head", "max_draft_len": 3}, HEAD),
        ("llm_api", {"decoding_type": "MTP", "num_nextn_predict_layers": 3}, {"max_draft_tokens": 3}),
        (
            "llm_api",
            {"decoding_type": "Eagle3", "speculative_model": "a", "max_draft_len": 2, "eagle_choices": [[0, 0], [1]]},
            {"draft_model": "a", "eagle_choices": [[0, 0], [1]]},
        ),
    ],
)
def test_a_speculative_config(dialect, section, options):
    assert translate_settings(Path("file"), {"speculative_config": section}, DIALECTS[dialect]) == options


def test_headraces_own_name_wins():
    given = {"speculative_config": {"method": "ngram"}, "speculation": "none"}
    assert translate_settings(Path("file"), given, DIALECTS["vllm"]) == {"speculation": "none"}


def test_tensorrt_llms_way_to_write_a_tree():
    options = translate_settings(Path("file"), {"eagle_choices": "{0, 0}, {1}"}, DIALECTS["tensorrt_llm"])
    assert options == {"eagle_choices": "[[0, 0], [1]]"}
