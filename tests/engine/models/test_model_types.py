"""Each causal or encoder type of the installed transformers, shrunk, gives its results or is refused by name."""

import json
import logging

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from headrace import ExecutorConfig, StartupError
from headrace.models.loading import open_model
from support.checkpoints import assert_close, logits_of, random_ids, reference_logits
from support.library import open_executor, request, run_together
from support.shrinking import WINDOW, scramble, tiny_config, write_shrunk

# transformers cannot build these from a config alone, or not without timm, so they are tried with no real weights.
UNBUILDABLE = ("gemma3n", "gemma4_assistant", "musicgen", "musicgen_melody")
# Refusing everything would pass the sweep, so these popular types must be served.
SERVED = (
    *("apertus", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "glm4", "glm4_moe", "gpt_bigcode", "gpt_neox"),
    *("ministral3", "olmo2", "olmo3", "olmoe", "opt", "phi", "phimoe", "qwen2_moe", "seed_oss", "smollm3"),
    "starcoder2",
)
ENCODER_TYPES = {*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "canine", "lilt", "markuplm", "splinter"}
SERVED_ENCODERS = ("albert", "camembert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "nomic_bert")


def assert_gives_transformers_logits(folder):
    """Two prompts share steps, and the longer passes the window three times over, in chunks."""
    prompts = [random_ids(3 * WINDOW + 3, seed=0), random_ids(WINDOW + 6, seed=1)]
    asked = {"max_tokens": 3, "ignore_eos": True, "return_generation_logits": True}
    with open_executor(folder, dtype="float32", max_num_tokens=32, max_batch_size=2, kv_cache_tokens=2048) as executor:
        results = run_together(executor, [request(prompt, **asked) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert_close(logits_of(result), reference_logits(folder, prompt, result.token_ids))


def path_of(folder):
    try:
        model = open_model(str(folder), ExecutorConfig().load_config)
    except StartupError:
        return "refused"
    if model.spec.own_cache:
        return f"own cache, {model.spec.own_cache.stepping.mode}"
    return "native" if model.module is None else "paged cache"


def refusal_by(attempt):
    try:
        attempt()
    except StartupError as error:
        return str(error)
    return None


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - set(UNBUILDABLE)))
def test_a_model_type_is_right_or_refused_by_name(tmp_path, model_type, record_property):
    folder = write_shrunk(tmp_path / "float32", model_type)
    refusal = refusal_by(lambda: assert_gives_transformers_logits(folder))
    # With --junitxml, the report tells what became of each type.
    record_property("outcome", refusal or (path_of(folder)))
    if refusal is not None:
        assert json.loads((folder / "config.json").read_text())["model_type"] in refusal.split("; Headrace serves")[0]
        assert model_type not in SERVED

    # Real checkpoints have 16 bits, whose rounding must neither hide a fault from the start-up check nor fail it.
    rounded = write_shrunk(tmp_path / "bfloat16", model_type, torch.bfloat16)
    # MiniMax stores its decay rates. Once those are rounded, its own cache no longer gives the logits of a whole text.
    assert path_of(rounded) == ("own cache, none" if model_type == "minimax" else path_of(folder))


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() & set(UNBUILDABLE)))
def test_a_model_type_that_cannot_be_shrunk_is_refused_by_name(tmp_path, model_type):
    described = {"model_type": model_type, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]}
    (tmp_path / "config.json").write_text(json.dumps(described))
    save_file({"unused": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=model_type):
        open_executor(tmp_path)


@pytest.mark.lengthy
@pytest.mark.parametrize("model_type", ["ergo", "ministral", "starcoder2", "gemma3n_text"])
def test_types_with_windows_or_unusual_configs_are_served(tmp_path, model_type):
    assert_gives_transformers_logits(write_shrunk(tmp_path, model_type))


@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("doge", "it builds or changes its attention mask itself"),
        ("moshi", "transformers applies its sliding_window of 24 to its cache, but not to its masks"),
        ("camembert", "it does not number its positions from 0"),
    ],
)
def test_what_a_short_text_would_not_show_keeps_a_model_off_the_paged_cache(tmp_path, caplog, model_type, cause, dtype):
    with caplog.at_level(logging.INFO):
        assert_gives_transformers_logits(write_shrunk(tmp_path, model_type, dtype))
    assert f"the paged cache cannot serve this model, since {cause}" in caplog.text


def test_an_infinite_float_in_a_config_is_read(tmp_path):
    write_shrunk(tmp_path, "granitemoehybrid")
    assert json.loads((tmp_path / "config.json").read_text())["time_step_limit"][1] == {"__float__": "Infinity"}
    assert_gives_transformers_logits(tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", sorted(ENCODER_TYPES))
def test_an_encoder_type_is_right_or_refused_by_name(tmp_path, model_type, record_property):
    inputs = [random_ids(3 * WINDOW + 3, seed=0), random_ids(9, seed=1)]
    outcomes = []
    for kind in (AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification):
        folder = tmp_path / kind.__name__
        try:
            config = tiny_config(model_type, is_decoder=False)
            with torch.device("meta"):
                assert kind.from_config(config).num_parameters() < 30_000_000
            scramble(kind.from_config(config)).save_pretrained(folder)
            with torch.no_grad():
                model = kind.from_pretrained(folder, attn_implementation="eager")
                batches = [torch.tensor([token_ids]) for token_ids in inputs]
                wanted = [model(input_ids=ids, attention_mask=torch.ones_like(ids))[0][0] for ids in batches]
        except Exception:
            continue  # The type lacks this head, or transformers does not run its tiny version on token ids.
        try:
            with open_executor(folder, dtype="float32") as executor:
                results = run_together(executor, [request(token_ids) for token_ids in inputs])
        except StartupError as error:
            outcomes.append(f"refused: {error}")
            continue
        for result, rows in zip(results, wanted, strict=True):
            if kind is AutoModel:
                assert_close(result.embedding, rows.mean(0))
            else:
                assert_close(result.token_logits if result.class_scores is None else result.class_scores, rows)
        outcomes.append("native" if path_of(folder) == "native" else "transformers")
    assert model_type not in SERVED_ENCODERS or set(outcomes) in ({"native"}, {"transformers"}), outcomes
    if not outcomes:
        pytest.skip("transformers does not run its tiny version on token ids")
    record_property("outcome", outcomes[0])
