"""A config or a weight file means here what it means to transformers."""

import codecs
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace import ExecutorConfig, RequestError, StartupError
from headrace.models.checkpoint.files import checkpoint_files
from headrace.models.checkpoint.quantization_config import check_quantization
from headrace.models.loading import open_model
from support.checkpoints import assert_close, edit_json, logits_of, random_ids, reference_logits, write_tiny
from support.encoders import write_encoder
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together
from support.variants import (
    DENSE_SPARSITY,
    SHORT_CONTEXT,
    write_bidirectional_embedder,
    write_llama_with_own_code,
    write_phi4_mini,
)

PROMPT = random_ids(40, seed=0)
SCORED = {"max_tokens": 2, "ignore_eos": True, "return_generation_logits": True}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def assert_serves_like(folder, original, sign=1, **options):
    with open_executor(folder, dtype="float32", max_batch_size=2, **options) as executor:
        result = executor.generate(PROMPT, **SCORED)
    assert_close(logits_of(result), sign * reference_logits(original, PROMPT, result.token_ids))


@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
def test_a_decoder_that_is_not_causal_gives_sentence_transformers_embeddings(tmp_path, form):
    reference = write_bidirectional_embedder(tmp_path)
    texts = ["A channel brings water to the wheel of the old mill.", "Mill"]
    with open_executor(tmp_path / "embedder", kernels=form, max_batch_size=2, max_model_len=64) as executor:
        results = run_together(executor, [request(text) for text in texts])
        with pytest.raises(RequestError, match="only encodes"):
            executor.generate("Mill", max_tokens=3)
    assert_close([result.embedding for result in results], reference.encode(texts))


@pytest.mark.parametrize("is_native", [True, False])
def test_phi4_minis_shape_serves_a_long_context(tmp_path, is_native):
    """transformers turns a long prompt's first tokens by the long factors too, so every chunk must."""
    write_phi4_mini(tmp_path)
    if not is_native:
        edit_json(tmp_path / "config.json", hidden_act="quick_gelu")
    prompt = random_ids(3 * SHORT_CONTEXT, seed=0)
    with open_executor(tmp_path, max_model_len=8192, max_num_tokens=32, max_batch_size=2) as executor:
        result = executor.generate(prompt, **SCORED)
    assert_close(logits_of(result), reference_logits(tmp_path, prompt, result.token_ids))
    assert_serves_like(tmp_path, tmp_path)

    short, long = (
        open_model(str(tmp_path), ExecutorConfig(max_model_len=length).load_config).spec for length in (None, 8192)
    )
    if is_native:
        assert (short.default_length, short.foreign_config) == (SHORT_CONTEXT, None)
        return
    assert (short.max_positions, long.max_positions) == (SHORT_CONTEXT, 2**17)
    assert long.foreign_config != short.foreign_config
    # This is what identifies the stored KV blocks of every earlier version.
    assert short.foreign_config == json.dumps(json.loads((tmp_path / "config.json").read_text()), sort_keys=True)


def test_longrope_keeps_its_short_factors_by_default_in_any_family(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": SHORT_CONTEXT}
    write_tiny(tmp_path, rope_parameters={"rope_type": "longrope", "rope_theta": 10000.0, **factors})
    assert_serves_like(tmp_path, tmp_path)


def test_the_code_of_a_known_type_runs_if_it_is_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = write_llama_with_own_code(tmp_path / "own")
    assert_serves_like(folder, tiny)
    assert_serves_like(folder, tiny, sign=-1, trust_remote_code=True)
    (folder / "own.py").write_text("from transformers import NoSuchClass\n")
    with pytest.raises(StartupError, match=r"auto_map.*NoSuchClass.*without trust_remote_code"):
        open_executor(folder, trust_remote_code=True)


def test_an_encoders_own_code_is_refused_if_it_is_trusted(tmp_path):
    write_encoder(tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "own.Model"})
    with pytest.raises(StartupError, match="auto_map names the checkpoint's own code"):
        open_executor(tmp_path, trust_remote_code=True)


def test_a_config_with_a_byte_order_mark(tiny, copy):
    path = copy / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_serves_like(copy, tiny)


def test_a_config_that_names_another_for_this_version(copy):
    edit_json(shutil.copy(copy / "config.json", copy / "config.4.0.0.json"), rms_norm_eps=0.5)
    edit_json(copy / "config.json", configuration_files=["config.4.0.0.json"])
    assert_serves_like(copy, copy)


@pytest.mark.parametrize(
    ("name", "shard_size"), [("tuned.safetensors", "1GB"), ("tuned.safetensors.index.json", "99KB")]
)
def test_a_config_that_names_its_weights(copy, tmp_path, name, shard_size):
    tuned = write_tiny(tmp_path / "tuned", seed=1, shard_size=shard_size)
    for path in tuned.glob("*.safetensors*"):
        shutil.copy(path, copy / path.name.replace("model.", "tuned."))
    edit_json(copy / "config.json", transformers_weights=name)
    assert_serves_like(copy, tuned)
    assert_serves_like(copy, copy)
    assert copy / name in checkpoint_files(copy, with_code=False)

    edit_json(copy / "config.json", transformers_weights="../tuned/model.safetensors")
    with pytest.raises(StartupError, match="transformers_weights must name"):
        open_executor(copy)


def test_an_index_without_a_weight_map_is_named(copy):
    (copy / "model.safetensors").unlink()
    (copy / "model.safetensors.index.json").write_text('{"weight_map": ["model-1.safetensors"]}')
    with pytest.raises(StartupError, match=r"index\.json must have a weight_map"):
        open_executor(copy)


def test_a_saved_choice_of_kernels_or_outputs_changes_nothing(tmp_path):
    original = write_tiny(tmp_path / "original", "olmo2")
    folder = shutil.copytree(original, tmp_path / "edited")
    edit_json(folder / "config.json", attn_implementation="flash_attention_2", return_dict=False)
    assert_serves_like(folder, original)


def test_tied_weights_that_are_stored_as_the_head_in_float64(tmp_path):
    path = write_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.to(torch.float64) for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    assert_serves_like(tmp_path, tmp_path)


def test_an_adapter_beside_the_weights_is_not_dropped(copy):
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"adapter_config\.json beside its weights"):
        open_executor(copy)


def test_a_dense_sparsity_config_loads(tiny, copy):
    edit_json(copy / "config.json", quantization_config=DENSE_SPARSITY)
    assert_serves_like(copy, tiny)


def test_quantization_is_found_in_the_text_config_too(copy):
    edit_json(copy / "config.json", text_config={"quantization_config": {"quant_method": "hqq"}})
    with pytest.raises(StartupError, match=r"quantized \(hqq\)"):
        open_executor(copy)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (DENSE_SPARSITY | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (DENSE_SPARSITY | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (DENSE_SPARSITY | {"config_groups": ["all"]}, "config_groups"),
        (compressed(strategy="attn_head"), "config_groups.all.weights.strategy"),
        (compressed(sub_block_structure=[2, 2]), "config_groups.all.weights.sub_block_structure"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*mlp.*": {}}}, "dynamic"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
    ],
)
def test_a_quantization_key_that_is_not_known_to_be_harmless_is_refused(settings, named):
    with pytest.raises(StartupError, match=f" with {named} "):
        check_quantization(settings)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("GPTQConfig", {"bits": 4, "dataset": "c4"}), ("AwqConfig", {}), ("FineGrainedFP8Config", {})],
)
def test_every_key_that_transformers_writes_for_a_format_is_known(tiny, copy, name, arguments):
    settings = getattr(transformers, name)(**arguments).to_dict()
    edit_json(copy / "config.json", quantization_config=settings)
    assert open_model(str(copy), ExecutorConfig().load_config).weights.method == settings["quant_method"]
