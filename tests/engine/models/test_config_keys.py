"""Each key of each native family's config is changed in turn. Headrace follows transformers, or refuses by name."""

import copy
import dataclasses
import json
import logging

import pytest
import torch
import transformers
from transformers import AutoConfig

from headrace import ExecutorConfig, StartupError
from headrace.models.checkpoint.support import NATIVE
from headrace.models.families import config_keys
from headrace.models.families.configs import describe_decoder
from headrace.models.families.encoder_decoders import ENCODER_DECODERS
from headrace.models.families.encoders import ENCODERS
from headrace.models.families.multimodal import MULTIMODAL_FAMILIES
from headrace.models.families.spec import NotNativeError
from headrace.models.loading import open_model
from support.checkpoints import assert_close, logits_of, random_ids
from support.encoders import random_rows
from support.library import open_executor
from support.shrinking import scramble

PROMPT = random_ids(40, seed=0, vocabulary=90)
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TOKENS | LAYERS | {"num_key_value_heads": 2, "max_position_embeddings": 64}
GEMMA = DECODER | {"head_dim": 8, "sliding_window": 12, "query_pre_attn_scalar": 8}
GRANITE = DECODER | {"logits_scaling": 2.0, "residual_multiplier": 0.5}
QWEN = DECODER | {"head_dim": 8, "use_sliding_window": True, "sliding_window": 12}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA4 = DECODER | EXPERTS | {"head_dim": 8, "intermediate_size_mlp": 24, "interleave_moe_layer_step": 2}
LLAMA4 |= {"no_rope_layer_interval": 2, "attention_chunk_size": 12, "floor_scale": 8}
LLAMA4_PROJECTOR = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 = DECODER | HYBRID | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN3_5_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
LFM = DECODER | {"layer_types": ["conv", "full_attention"]}
NEMOTRON = {
    "num_hidden_layers": 4,
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 8,
}
NEMOTRON |= {"chunk_size": 16, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
TOWER = {"vision_config": LAYERS | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}}
BART = TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 40}
LATENTS = DECODER | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 12, "v_head_dim": 8}
LATENTS |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
LATENTS |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
INDEXER = {"index_topk": 12, "index_head_dim": 8, "index_n_heads": 32}
GEMMA4 = DECODER | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 3.0}
GEMMA4_EMBEDDINGS = {"vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 8}
QWEN4 = QWEN3_5 | {"hc_lowrank": 8, "indexer_n_heads": 32, "indexer_head_dim": 16, "indexer_budget": 16}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
QWEN4_EXPERTS = QWEN4 | QWEN3_5_EXPERTS | {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
QWEN_VL = DECODER | {"head_dim": 8, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
QWEN3_VL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
ASR_TOWER = {"encoder_layers": 1, "d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "output_dim": 32}
KIMI_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
BASES = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), LATENTS),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), LATENTS | INDEXER),
    "kimi_k25": {"vision_config": KIMI_TOWER, "projection_hidden_size": 32, "text_config": LATENTS},
    "gemma4_text": GEMMA4 | GEMMA4_EMBEDDINGS,
    "gemma4": {"text_config": GEMMA4 | GEMMA4_EMBEDDINGS},
    "gemma4_unified_text": GEMMA4,
    "gemma4_unified": {"text_config": GEMMA4},
    "qwen4_text": QWEN4,
    "qwen4": {"vision_config": QWEN_TOWER, "text_config": QWEN4},
    **dict.fromkeys(("qwen4_moe_text", "qwen4_exp_text"), QWEN4_EXPERTS),
    **{family: {"vision_config": QWEN_TOWER, "text_config": QWEN4_EXPERTS} for family in ("qwen4_moe", "qwen4_exp")},
    **dict.fromkeys(("llama", "mistral", "phi3"), DECODER),
    **dict.fromkeys(("qwen2", "qwen3"), QWEN | {"max_window_layers": 1}),
    **dict.fromkeys(ENCODERS, TOKENS | LAYERS | {"max_position_embeddings": 64}),
    "distilbert": TOKENS | {"dim": 32, "hidden_dim": 40, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 64},
    "modernbert": TOKENS
    | LAYERS
    | {"max_position_embeddings": 64, "local_attention": 12, "global_attn_every_n_layers": 2}
    | {"cls_token_id": 1, "sep_token_id": 2},
    "qwen2_vl": {"vision_config": QWEN_TOWER | {"embed_dim": 32}, "text_config": QWEN_VL},
    **{family: {"vision_config": QWEN_TOWER, "text_config": QWEN_VL} for family in ("qwen2_5_vl", "qwen3_vl")},
    "qwen3_vl_moe": {"vision_config": QWEN_TOWER, "text_config": QWEN_VL | QWEN3_VL_EXPERTS},
    "qwen3_asr": {"audio_config": ASR_TOWER, "text_config": QWEN | {"max_window_layers": 1}},
    "ministral": DECODER | {"head_dim": 8, "sliding_window": 12},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2},
    "gpt2": TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "mixtral": DECODER | EXPERTS,
    "qwen3_moe": QWEN | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": DECODER | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2},
    "gpt_oss": DECODER | EXPERTS | {"head_dim": 8, "sliding_window": 12, "swiglu_limit": 1.0},
    "llama4_text": LLAMA4,
    "minimax_m2": DECODER | EXPERTS | {"head_dim": 8},
    "ministral3": DECODER | {"head_dim": 8},
    "olmo3": DECODER | {"sliding_window": 12},
    "smollm3": DECODER | {"use_sliding_window": True, "sliding_window": 12, "no_rope_layer_interval": 2},
    "qwen3_5_text": QWEN3_5,
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_next"), QWEN3_5 | QWEN3_5_EXPERTS),
    "qwen3_5": {"vision_config": QWEN_TOWER, "text_config": QWEN3_5},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER, "text_config": QWEN3_5 | QWEN3_5_EXPERTS},
    "lfm2": LFM | {"block_multiple_of": 8},
    "lfm2_moe": LFM | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_dense_layers": 1},
    "lfm3": LFM | {"head_dim": 8, "sliding_window": 12},
    "granitemoehybrid": GRANITE
    | EXPERTS
    | HYBRID
    | {"shared_intermediate_size": 16, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "nemotron_h": DECODER | NEMOTRON,
    "llama4": {"vision_config": TOWER["vision_config"] | LLAMA4_PROJECTOR, "text_config": LLAMA4},
    "mistral3": TOWER | {"text_config": LATENTS | {"model_type": "mistral4"}},
    "gemma3": TOWER | {"text_config": GEMMA | {"sliding_window_pattern": 2}, "mm_tokens_per_image": 4},
    "lfm2_vl": TOWER | {"text_config": LFM | {"block_multiple_of": 8}, "projector_hidden_size": 32},
    "lfm3_vl": TOWER | {"text_config": LFM | {"head_dim": 8, "sliding_window": 12}, "projector_hidden_size": 32},
    "llava": TOWER | {"text_config": GRANITE | {"model_type": "granite"}},
    **dict.fromkeys(("idefics3", "smolvlm"), TOWER | {"text_config": DECODER, "pad_token_id": 0}),
    "bart": BART | {"max_position_embeddings": 64},
    "whisper": BART | {"num_mel_bins": 8, "max_source_positions": 32, "begin_suppress_tokens": None},
    "t5": TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1},
}

ACTIVATIONS = ["relu", "gelu", "gelu_new", "silu", "quick_gelu"]
ORIGINAL = {"original_max_position_embeddings": 16}
ROPES = [
    {"rope_type": "default", "rope_theta": 50.0},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0, "attention_factor": 1.5, "truncate": False, **ORIGINAL},
    {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, **ORIGINAL},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]
# These keys are tried on every family, since transformers also reads keys that a config class does not declare.
UNDECLARED = {
    "is_causal": [False, True, None],
    "head_dim": [16],
    "sliding_window": [7, None],
    "layer_types": [["sliding_attention", "full_attention"], ["full_attention", "chunked_attention"]],
    "attention_bias": [True],
    "mlp_bias": [True],
    "hidden_activation": ["relu"],
    "rope_theta": [50.0],
    "rope_scaling": [{"type": "linear", "factor": 3.0}],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "a_key_of_some_trainer": [3],
}
# These are for keys whose type or default suggests no other value, or too few.
VALUES = {
    **dict.fromkeys(("hidden_act", "activation_function", "projector_hidden_act"), ACTIVATIONS),
    **dict.fromkeys(("activation", "classifier_activation"), ACTIVATIONS),
    "classifier_pooling": ["mean"],
    **UNDECLARED,
    "final_logit_softcapping": [0.5, None],
    "attn_logit_softcapping": [0.5, None],
    "suppress_tokens": [[5]],
    "begin_suppress_tokens": [[5]],
    "hidden_activation": ACTIVATIONS,
    "rope_parameters": ROPES,
    "feed_forward_proj": ["gated-gelu", "gated-silu", "gelu"],
    "transformers_version": ["4.40.0"],
    "dtype": ["bfloat16"],
    "id2label": [{"0": "only"}],
    "label2id": [{"a": 0, "b": 1}],
    "problem_type": ["regression"],
    "n_inner": [24],
    "num_decoder_layers": [2],
    "relative_attention_max_distance": [20],
    "mlp_only_layers": [[0]],
    "moe_layers": [[0]],
    "full_attn_idxs": [[0]],
    "time_step_limit": [[0.5, 0.7]],
    "position_embedding_type": ["rope", "nope"],
    **dict.fromkeys(("layers_block_type", "mtp_layers_block_type"), (["full_attention", "mlp"],)),
    **dict.fromkeys(("mlp_hidden_act", "mamba_hidden_act"), ACTIVATIONS),
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "moe_latent_size": [16],
    "no_rope_layers": [[0, 1], [0, 0], [1]],
    "classifier_dropout": [0.5],
    "summary_type": ["mean"],
    "summary_activation": ["tanh"],
    "use_bidirectional_attention": [True],
    "vision_feature_select_strategy": ["full"],
    "vision_feature_layer": [-1],
    "topk_method": ["greedy", "group_limited_greedy"],
    **dict.fromkeys(("num_mtp_layers", "top_k_experts"), (1,)),
    "mtp_layer_types": [["full_attention"]],
    "mlp_layer_types": [["sparse", "dense"]],
    "indexer_types": [["full", "shared"]],
    "num_experts": [8],
    "moe_intermediate_size": [32],
    "output_gate_type": ["sigmoid", "silu"],
    "ple_layer_ids": [[]],
}
# All families together take two minutes, so the others run under `make test-sweep`.
IN_EVERY_RUN = ("llama", "qwen2", "bert", "t5")
# An indexer chooses among earlier tokens whatever `is_causal` says, so these families go on generating.
ALWAYS_CAUSAL = ("deepseek_v32", "glm_moe_dsa", "qwen4")
NOT_CHANGED = ("architectures", "text_config", "vision_config", "audio_config")


def other_values(key, value):
    if key in VALUES:
        return VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if key.endswith(("_token_id", "_token_index")):
        return [95]
    if isinstance(value, int):
        return [2 * value or 4]
    assert isinstance(value, float), f"VALUES needs another value for {key}, which is {value!r}"
    return [value / 2 + 0.3]


def changes_of(config):
    keys = [field.name for field in dataclasses.fields(config) if field.name not in NOT_CHANGED]
    for key in dict.fromkeys([*keys, *UNDECLARED]):
        for value in other_values(key, None if key in VALUES else getattr(config, key, None)):
            yield key, value


def changed_configs(family):
    """Yields each key with the whole config.json in which it is changed."""
    base = {"model_type": family, **BASES[family]}
    config = AutoConfig.for_model(**copy.deepcopy(base))
    yield "model_type", base
    for key, value in changes_of(config):
        yield key, base | {key: value}
    if family in MULTIMODAL_FAMILIES:
        for key, value in changes_of(config.text_config):
            yield key, base | {"text_config": base["text_config"] | {key: value}}


def auto_class(family):
    if family in MULTIMODAL_FAMILIES:
        return transformers.AutoModelForMultimodalLM
    if family in ENCODERS:
        return transformers.AutoModelForSequenceClassification
    if family == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    return transformers.AutoModelForSeq2SeqLM if family in ENCODER_DECODERS else transformers.AutoModelForCausalLM


@torch.no_grad()
def reference_outputs(folder, described):
    """Writes weights that fit the config, and returns what transformers then computes from the folder."""
    family = described["model_type"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(described))
    model = auto_class(family).from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    scramble(model).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(described | {"architectures": [type(model).__name__]}))
    model = auto_class(family).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    inputs = {"input_ids": torch.tensor([PROMPT])}
    if family == "whisper":
        inputs = {"input_features": torch.from_numpy(features_for(described))[None]}
    if family in ENCODER_DECODERS:
        inputs["decoder_input_ids"] = torch.tensor([[described["decoder_start_token_id"], *PROMPT]])
    model.config.return_dict = True
    return model(**inputs, use_cache=False, output_hidden_states=True)


def features_for(described):
    return random_rows(described["num_mel_bins"], 2 * described["max_source_positions"])


def is_bidirectional(described):
    family = described["model_type"]
    if family == "gemma3_text" and described.get("use_bidirectional_attention"):
        return True
    return described.get("is_causal") is False and not family.startswith(ALWAYS_CAUSAL)


def assert_follows(folder, described, wanted):
    family = described["model_type"]
    options = {"max_images": 0} if family in MULTIMODAL_FAMILIES else {}
    with open_executor(
        folder, dtype="float32", kernels="reference", max_model_len=48, max_batch_size=1, **options
    ) as executor:
        if family in ENCODERS:
            assert_close(executor.generate(PROMPT, normalize=False).class_scores, wanted.logits[0])
        elif is_bidirectional(described):
            assert_close(executor.generate(PROMPT, normalize=False).embedding, wanted.hidden_states[-1][0].mean(0))
        else:
            asked = {"max_tokens": 1, "return_generation_logits": True}
            if family in ENCODER_DECODERS:
                asked["decoder_prompt"] = PROMPT
            if family == "whisper":
                asked["encoder_input_features"] = features_for(described)
            result = executor.generate([] if family == "whisper" else PROMPT, **asked)
            assert_close(logits_of(result), wanted.logits[0, -1:])


def fault_of(folder, key, described):
    """Returns what is wrong with Headrace's answer to this config, or None."""
    try:
        wanted = reference_outputs(folder, described)
    except Exception:
        assert key != "model_type"
        # transformers itself rejects this value, so there is no right answer. A traceback is still wrong.
        wanted = None
    try:
        if wanted is None:
            open_model(str(folder), ExecutorConfig().load_config)
        else:
            assert_follows(folder, described, wanted)
    except StartupError as error:
        return f"refused without its name: {error}" if wanted is not None and key not in str(error) else None
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[] if family in IN_EVERY_RUN else [pytest.mark.sweep]) for family in BASES]
)
def test_each_key_is_followed_or_refused_by_name(tmp_path, family):
    faults = []
    for index, (key, described) in enumerate(changed_configs(family)):
        if fault := fault_of(tmp_path / str(index), key, described):
            value = described.get("text_config", {}).get(key, described.get(key))
            faults.append(f"{key} = {value}: {' '.join(fault.split())}")
    assert not faults, "\n".join(faults)


def test_every_family_has_its_keys_tried():
    """transformers cannot open the first alone, and opens the second only under `mistral3`, where it is tried."""
    assert NATIVE.keys() - BASES.keys() == {"kimi_k2", "mistral4"}


def test_a_key_that_transformers_never_reads_is_named_in_the_log_and_changes_nothing(caplog):
    plain = {"model_type": "llama", **DECODER}
    with caplog.at_level(logging.INFO):
        spec = describe_decoder(plain | {"unsloth_version": "1", "rope_interleaved": False, "sliding_window": 7})
    assert "rope_interleaved, sliding_window, unsloth_version" in caplog.text
    assert dataclasses.replace(spec, rope_config=None) == dataclasses.replace(describe_decoder(plain), rope_config=None)


@pytest.mark.parametrize(("key", "value"), [("attention_bias", True), ("head_dim", 16)], ids=["declared", "undeclared"])
def test_a_key_that_a_family_forgets_is_never_dropped(key, value):
    """This is what happens when a new version of transformers gives a family a new key."""
    recording = config_keys.RecordingConfig(AutoConfig.for_model("granite", **{key: value}))
    NATIVE["granite"](recording)
    assert config_keys.check_keys(recording) == []
    recording.read_keys.remove(key)
    with pytest.raises(NotNativeError, match=f"cannot apply {key} = "):
        config_keys.check_keys(recording)
