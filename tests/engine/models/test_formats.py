"""Weights that are quantized, pickled, in memory or streamed, and checkpoints with code of their own."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from headrace import Executor, ExecutorConfig, RequestError, StartupError
from headrace.models.checkpoint.quantized import QuantizedWeights
from headrace_kernels import ops
from headrace_kernels.cpu.backend import CpuKernels
from headrace_kernels.formats.search import quantize_in_groups
from headrace_kernels.quantization import FP8, to_fp8
from headrace_kernels.reference.backend import ReferenceKernels
from support.checkpoints import assert_close, edit_json, logits_of, random_ids, randomised, reference_of, write_tiny
from support.encoders import as_file, picture
from support.families import MECHANISMS
from support.formats import SIZES, linears, write_quantized
from support.library import open_executor

PROMPT = random_ids(20, seed=0)
FP4 = {"num_bits": 4, "type": "float"}
SCORED = {"max_tokens": 1, "return_generation_logits": True}


@torch.no_grad()
def assert_serves(executor, model):
    with executor:
        assert_close(logits_of(executor.generate(PROMPT, **SCORED)), model(torch.tensor([PROMPT])).logits[0, -1:])


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, "llama"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, "qwen2"),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32, "checkpoint_format": "gptq_v2"}, "olmo2"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "llama"),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "llama"),
    ],
)
def test_quantized_checkpoints_are_the_matrices_that_they_stand_for(tmp_path, settings, family):
    model, named = write_quantized(tmp_path, settings, family), settings["quant_method"].replace("fp8", "none")
    assert_serves(open_executor(tmp_path, dtype="float32", quantization=named), model)


@pytest.mark.parametrize("family", ["llama", "olmo2", "qwen3_moe", "phimoe"])
def test_4_bits_stay_4_bits_and_nothing_is_widened_on_the_way(tmp_path, monkeypatch, family):
    model = write_quantized(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}, family)
    packed = []
    pack_codes = CpuKernels.pack_codes
    monkeypatch.setattr(CpuKernels, "pack_codes", lambda *args: packed.append(pack_codes(*args)) or packed[-1])
    load = QuantizedWeights._load
    widened = []
    monkeypatch.setattr(QuantizedWeights, "_load", lambda weights, name: widened.append(name) or load(weights, name))
    assert_serves(open_executor(tmp_path, dtype="float32"), model)
    num_weights = sum(one.numel() for name, one in model.named_parameters() if "_proj" in name)
    assert sum(weight.outputs * weight.inputs for weight in packed) == num_weights
    assert sum(weight.data.nbytes for weight in packed) < 0.65 * num_weights
    assert not [name for name in widened if "_proj" in name or "experts" in name]


def test_nvfp4_as_the_model_optimizer_writes_it(tmp_path):
    model = write_quantized(tmp_path, {"quant_method": "modelopt"})
    edit_json(tmp_path / "config.json", quantization_config=None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))
    assert_serves(open_executor(tmp_path, dtype="float32", quantization="modelopt_fp4"), model)


@pytest.mark.parametrize("part", ["weight", "weight_scale_inv"])
def test_a_nan_among_the_codes_or_the_scales_is_refused(tmp_path, part):
    write_quantized(tmp_path, {"quant_method": "fp8", "weight_block_size": [64, 128]})
    tensors = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"model.layers.1.mlp.up_proj.{part}"][0, 0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(
        StartupError, match=r"layers\.1\.mlp\.up_proj\.weight: it has codes or scales that are not finite"
    ):
        open_executor(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral", "olmo2"])
@torch.no_grad()
def test_int4_serves_the_matrices_that_the_search_gives(tmp_path, family):
    model = copy.deepcopy(reference_of(write_tiny(tmp_path, family, tie_word_embeddings=False)))
    is_native = family != "olmo2"
    for name, parameter in model.named_parameters():
        if "_proj" in name or "lm_head" in name or ("embed" in name and is_native):
            bits = 6 if "_proj" not in name and is_native else 4
            parameter.copy_(quantize_in_groups(parameter.flatten(0, -2), bits).dequantize().view(parameter.shape))
    assert_serves(open_executor(tmp_path, dtype="float32", quantization="int4"), model)


def test_fp8_stays_in_8_bits_where_there_is_a_kernel(tmp_path, monkeypatch):
    model, built, build = write_quantized(tmp_path, {"quant_method": "fp8"}), [], ReferenceKernels.build
    monkeypatch.setattr(ReferenceKernels, "build", lambda *args: built.extend(args[1]) or build(*args))
    for module in linears(model).values():  # that kernel rounds its inputs too
        module.register_forward_pre_hook(lambda _, inputs: (rounded := to_fp8(inputs[0]))[0].float() * rounded[1])
    assert_serves(open_executor(tmp_path, kernels="reference", max_loras=0), model)
    assert [call.weight.data.itemsize for call in built if isinstance(call, ops.Linear)] == [1] * 8 + [4]


@pytest.mark.parametrize(
    "scheme",
    [
        {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 8, "type": "int", "strategy": "channel", "format": "int-quantized"},
        {"num_bits": 8, "type": "float", "strategy": "channel", "format": "float-quantized"},
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": FP8, "format": "nvfp4-pack-quantized"},
        FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "format": "mxfp4-pack-quantized"},
    ],
    ids=str,
)
@torch.no_grad()
def test_what_compressed_tensors_writes(tmp_path, scheme):
    wanted = copy.deepcopy(reference_of(write_tiny(tmp_path, **SIZES)))
    model, weights = copy.deepcopy(wanted), {name: value for name, value in scheme.items() if name != "format"}
    group = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for module, plain in zip(linears(model).values(), linears(wanted).values(), strict=True):
        own = module.quantization_scheme.weights
        factor = None
        if hasattr(module, "weight_global_scale"):
            factor = module.weight_global_scale.copy_(generate_gparam(*module.weight.aminmax()))
        scale, zero = calculate_qparams(
            *module.weight.unflatten(1, (module.weight_scale.shape[1], -1)).aminmax(dim=2), own, factor
        )
        module.weight_scale.copy_(scale)
        module.weight_zero_point.copy_(zero)
        plain.weight.copy_(fake_quantize(module.weight, scale, zero, own, global_scale=factor))
    compressor = ModelCompressor.from_pretrained_model(
        model, quantization_format=scheme.get("format", "pack-quantized")
    )
    compressor.compress_model(model)
    save_file({name: one.contiguous() for name, one in model.state_dict().items()}, tmp_path / "model.safetensors")
    compressor.update_config(str(tmp_path))
    assert_serves(open_executor(tmp_path, dtype="float32"), wanted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantized \(bitsandbytes\), which is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format 'marlin-24"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "cannot read the quantized tensor"),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "do not fit group_size 64"),
        (None, "has no tensor model.layers.0.self_attn.q_proj.weight"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, message):
    write_quantized(tmp_path, {"quant_method": "awq", "bits": 4, "group_size": 32})
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(StartupError, match=message):
        open_executor(tmp_path)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_codes_that_the_config_does_not_explain_are_refused(tmp_path, family, dtype):
    tensors, name = load_file(write_tiny(tmp_path, family) / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(
        {key: one.to(dtype if key == name else None, copy=True) for key, one in tensors.items()},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(StartupError, match=f"{name} is stored as {dtype}"):
        open_executor(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "qwen3_moe", "olmo2"])
def test_a_model_in_memory(tmp_path, family):
    model = reference_of(write_tiny(tmp_path, family, **{"num_experts": 8} if family == "qwen3_moe" else {}))
    assert_serves(Executor.from_weights(model.config, model.state_dict(), ExecutorConfig(max_batch_size=2)), model)
    with pytest.raises(StartupError, match=r"no tensor model\."):
        Executor.from_weights(model.config.to_dict(), {"lm_head.weight": model.lm_head.weight})


@pytest.mark.parametrize("form", ["reference", pytest.param("cuda", marks=pytest.mark.slow)])
def test_streamed_weights_leave_the_device_and_change_nothing(tmp_path, monkeypatch, form):
    fetched, fetch = [], ops.Fetch
    model = reference_of(write_tiny(tmp_path, "mixtral", num_hidden_layers=4, num_local_experts=3))
    monkeypatch.setattr(
        "headrace.models.layers.offloading.ops",
        type("Ops", (), {"Fetch": lambda *args: fetched.append(fetch(*args)) or fetched[-1]}),
    )
    assert_serves(open_executor(tmp_path, kernels=form, gpu_weights_percent=0.25, max_batch_size=1), model)
    in_layers = sum(one.nbytes for one in model.model.layers.parameters())
    assert sum(one.source.nbytes for one in fetched) == pytest.approx(0.75 * in_layers, rel=0.1)
    assert len({one.out.data_ptr() for one in fetched}) <= 4


def test_pickled_weights_need_the_operators_word(tiny, tmp_path):
    stored = shutil.copytree(tiny, tmp_path / "copy") / "model.safetensors"
    torch.save(load_file(stored), stored.with_name("pytorch_model.bin"))
    stored.unlink()
    with pytest.raises(StartupError, match="unless allow_pickle is set"):
        open_executor(stored.parent)
    assert_serves(open_executor(stored.parent, allow_pickle=True), reference_of(tiny))


def test_a_checkpoints_code_needs_the_operators_word(tiny, tmp_path, monkeypatch):
    folder, trace = shutil.copytree(tiny, tmp_path / "copy"), tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(trace)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(StartupError, match="its own code runs only with trust_remote_code"):
        open_executor(folder)
    assert not trace.exists()
    assert_serves(open_executor(folder, trust_remote_code=True), reference_of(tiny))


def test_the_text_of_gemma_3_with_a_vision_tower(tmp_path):
    layers = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}
    text, vision = layers | {"vocab_size": 211, "head_dim": 16}, layers | {"image_size": 32, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = randomised(transformers.AutoModelForImageTextToText, config)
    model.save_pretrained(tmp_path)
    assert_serves(open_executor(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "text_family"), [("mistral3", "ministral3"), ("llama4", "llama4_text"), ("qwen3_5", "qwen3_5_text")]
)
def test_the_text_of_a_model_whose_images_are_not_served(tmp_path, family, text_family):
    text_config = transformers.AutoConfig.from_pretrained(write_tiny(tmp_path / "text", **MECHANISMS[text_family]))
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8}
    if family == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 72}
    if family == "llama4":
        vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
    config = transformers.AutoConfig.for_model(family, text_config=text_config.to_dict(), vision_config=vision)
    model = randomised(transformers.AutoModelForImageTextToText, config)
    model.save_pretrained(tmp_path)
    executor = open_executor(tmp_path)
    with pytest.raises(RequestError, match="image"):
        executor.generate(PROMPT, images=[as_file(picture(0))])
    assert_serves(executor, model)


def write_mxfp4(folder):
    """Writes gpt-oss as it is published, and returns the model that the codes stand for by the MX specification."""
    write_tiny(folder, **MECHANISMS["gpt_oss"], hidden_size=64, intermediate_size=96)
    model = copy.deepcopy(reference_of(folder))
    tensors = load_file(folder / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        num_experts, num_inputs, num_outputs = tensors.pop(name).shape
        codes = torch.randint(16, (num_experts, num_outputs, num_inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        values = magnitudes[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** exponents[..., None]
        model.get_parameter(name).data = values.flatten(2).transpose(1, 2).contiguous()
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def test_mxfp4_experts_are_the_matrices_that_they_stand_for(tmp_path):
    model = write_mxfp4(tmp_path)
    assert_serves(open_executor(tmp_path, dtype="float32", quantization="mxfp4"), model)

    tensors = load_file(tmp_path / "model.safetensors")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    save_file(tensors | {name: tensors[name][:, :-1].clone()}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.experts\.down_proj_blocks: MXFP4 needs 16 bytes"):
        open_executor(tmp_path)
