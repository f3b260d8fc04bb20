"""Shrinks a multimodal model type of transformers to a tiny random checkpoint with its own processor.

Most of these processors need torchvision, so only the tests in `tests/multimodal` use this.
"""

import inspect
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from headrace.models.transformers_backend.modules import multimodal_class
from support.shrinking import scramble, tiny_settings

VOCABULARY = 448
_MOST_PARAMETERS = 60_000_000
_NAMED_TOKENS = (
    *("image", "video", "audio", "boi", "eoi", "boa", "eoa", "audio_bos", "audio_eos", "vision_start", "vision_end"),
    *(
        "image_start",
        "image_end",
        "start_image",
        "end_image",
        "context_image",
        "image_break",
        "video_start",
        "video_end",
    ),
    *("img_line_break", "image_boundary", "slice_start", "slice_end", "image_patch", "image_id_start", "image_id_end"),
)
_GEOMETRY = ("image_size", "patch_size", "vision_use_head")
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else MARKS[part.type] }}{% endfor %}"
    "{% endif %}{{ '\n' }}{% endfor %}answer:"
)
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_PARTIAL_ROPE = _QWEN_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
_QWEN = {"text_config": {"rope_parameters": _QWEN_ROPE}}
_QWEN3_VL = _QWEN | {"vision_config": {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 64}}
_QWEN3_5 = {"text_config": {"rope_parameters": _PARTIAL_ROPE}, "vision_config": {"num_position_embeddings": 64}}
_QWEN4_EXP = _QWEN3_5 | {"text_config": {"rope_parameters": _PARTIAL_ROPE, "ple_layer_ids": [1], "eos_token_id": 2}}
_GEMMA4 = {"text_config": {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2}}
_WINDOWED_TOWER = {"vision_config": {"window_size": 128, "fullatt_block_indexes": [1]}}
_MINICPM = {"vision_config": {"patch_size": 14}, "insert_layer_id": 1}
_INKLING = {"vision_config": {"text_hidden_size": 64}}
# These types need more than smaller numbers, or have a feature that their defaults leave off.
_CONFIGS = {
    **dict.fromkeys(("glm4v", "glm46v", "paddleocr_vl"), _QWEN),
    "glm4v_moe": {"text_config": {"rope_parameters": _PARTIAL_ROPE}},
    "llama4": {
        "vision_config": {"intermediate_size": 256, "vision_output_dim": 64}
        | dict.fromkeys(("projector_input_dim", "projector_output_dim"), 64)
    },
    "hy_v4_vl": {"text_config": {"rope_parameters": _QWEN_ROPE | {"mrope_section": [2, 1, 1]}}},
    "glm5_next": {"text_config": {"index_topk": 32, "qk_rope_head_dim": 0}},
    "aria": {"vision_config": {"image_size": 490, "patch_size": 14}},
    "deepseek_vl": {"vision_config": {"image_size": 384, "patch_size": 16}},
    **dict.fromkeys(("exaone4_5", "hyperclovax_vision_v2", "ovis2_5"), _WINDOWED_TOWER),
    **dict.fromkeys(("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"), _MINICPM),
    "vipllava": {"vision_feature_layers": [-2, 1]},
    "kimi_k25": {"projection_hidden_size": 64},
    "aya_vision": {"vision_config": {"image_size": 364}},
    "internvl": {"vision_config": {"image_size": [448, 448]}},
    "idefics3": {"vision_config": {"image_size": 364, "patch_size": 14}},
    "paligemma": {"projection_dim": 64, "vision_config": {"projection_dim": 64}},
    **dict.fromkeys(("inkling2", "inkling2_loop"), _INKLING),
    "gemma3": {"mm_tokens_per_image": 49, "vision_config": {"image_size": 56, "patch_size": 4}},
    "gemma4": _GEMMA4 | {"vision_config": {"position_embedding_size": 128}, "audio_config": {"output_proj_dims": 64}},
    "gemma4_unified": {"text_config": _GEMMA4["text_config"] | {"sliding_window": 72}}
    | {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}, "audio_config": {}},
    "qwen2_5_vl": _QWEN | {"vision_config": {"fullatt_block_indexes": [1], "window_size": 56}},
    "qwen2_vl": _QWEN | {"vision_config": {"embed_dim": 64}},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_asr": {"audio_config": {"output_dim": 64, "downsample_hidden_size": 16, "max_position_embeddings": 13}},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen4": _QWEN3_5,
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_moe": _QWEN4_EXP,
}
_GEMMA4_PARTS = {"image_processor": {"max_soft_tokens": 70}, "video_processor": {"num_frames": 2}}
_PARTS = {
    "aria": {"image_processor": {"max_image_size": 490}},
    "paligemma": {"image_processor": {"image_seq_length": 256}},
    "internvl": {"image_processor": {"size": {"height": 448, "width": 448}}},
    "gemma3": {"image_processor": {"size": {"height": 56, "width": 56}}},
    "gemma4": _GEMMA4_PARTS,
    "gemma4_unified": _GEMMA4_PARTS,
}
_PROCESSORS = {
    "lighton_ocr": {"patch_size": 14, "spatial_merge_size": 2},
    "mistral_large4": {"patch_size": 14, "spatial_merge_size": 2},
    "llava_onevision": {"num_image_tokens": 729},
    "gemma3": {"image_seq_length": 49},
    "mistral3": {"patch_size": 16, "spatial_merge_size": 2},
}


def _tokenizer(further_tokens=()):
    """It has a token for each byte, and for runs of line breaks, which processors put around images."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ["<pad>", "<s>", "</s>", *alphabet, "ĊĊ", "ĊĊĊ"]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    named = {f"{name}_token": f"<{name}>" for name in _NAMED_TOKENS}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )
    tokenizer.add_tokens(sorted(further_tokens), special_tokens=True)
    return tokenizer


def _merged(settings, changes):
    return settings | {
        key: _merged(settings.get(key) or {}, value) if key.endswith("_config") else value
        for key, value in changes.items()
    }


def _part(model_type, config, name):
    mappings = {
        "image_processor": IMAGE_PROCESSOR_MAPPING_NAMES,
        "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES,
        "feature_extractor": FEATURE_EXTRACTOR_MAPPING_NAMES,
    }
    named = mappings[name].get(model_type) or mappings[name][model_type.removesuffix("_moe")]
    kind = getattr(transformers, named if isinstance(named, str) else named.get("torchvision") or named["pil"])
    # A part's defaults may be those of another model that shares it.
    vision = getattr(config, "vision_config", None)
    settings = {}
    if hasattr(kind, "merge_size") and isinstance(getattr(vision, "patch_size", None), int):
        settings["patch_size"] = vision.patch_size
    if isinstance(size := getattr(vision, "image_size", None), int) and getattr(kind, "crop_size", None):
        settings |= {"crop_size": {"height": size, "width": size}}
        settings |= {"size": dict.fromkeys(kind.size, size)}
    elif isinstance(size, int) and "height" in (getattr(kind, "size", None) or ()):
        settings["size"] = {"height": size, "width": size}
    return kind(**settings | _PARTS.get(model_type, {}).get(name, {}))


def _processor(model_type, config):
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    parts = {name: _part(model_type, config, name) for name in kind.get_attributes() if name != "tokenizer"}
    settings = {}
    parameters = inspect.signature(kind.__init__).parameters
    if "vision_feature_select_strategy" in parameters:
        settings["vision_feature_select_strategy"] = getattr(config, "vision_feature_select_strategy", "default")
    if "num_additional_image_tokens" in parameters:
        settings |= {"num_additional_image_tokens": 1, "patch_size": config.vision_config.patch_size}
    settings |= _PROCESSORS.get(model_type, {})
    # A first processor tells which further tokens its tokenizer must have.
    first = kind(**parts, tokenizer=_tokenizer(), **settings)
    further = {str(value) for name, value in vars(first).items() if name.endswith("token") and value}
    return kind(**parts, tokenizer=_tokenizer(further), **settings)


def _config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    changes = _CONFIGS.get(model_type, {})
    default = kind(**{name: {} for name in changes if name.endswith("_config") and getattr(kind(), name) is None})
    text = {"vocab_size": VOCABULARY, "max_position_embeddings": 8192}
    for name in ("vocab_size_per_layer_input", "unpadded_vocab_size"):
        if hasattr(default.text_config, name):
            text[name] = VOCABULARY
    settings = tiny_settings(default)
    if vision := getattr(default, "vision_config", None):
        # A tower's own defaults may be those of another model that shares it.
        geometry = {name: getattr(vision, name) for name in _GEOMETRY if hasattr(vision, name)}
        settings["vision_config"] = geometry | settings["vision_config"]
    return kind(**_merged(_merged(settings, {"text_config": text}), changes))


def marks_of(processor):
    """Returns what a chat template writes for a file of each kind."""
    marks = {kind: str(getattr(processor, f"{kind}_token", "")) for kind in ("image", "video", "audio")}
    if hasattr(processor, "vision_start_token"):
        for kind in ("image", "video"):
            marks[kind] = processor.vision_start_token + marks[kind] + processor.vision_end_token
    return marks


def write_multimodal(folder, model_type):
    config = _config(model_type)
    processor = _processor(model_type, config)
    processor.chat_template = "{% set MARKS = " + json.dumps(marks_of(processor)) + " %}" + _TEMPLATE
    tokenizer = processor.tokenizer
    for number, key in enumerate(key for key in vars(config) if key.endswith(("_token_id", "_token_index"))):
        name = key.rpartition("_")[0]
        # Gemma 3's processor calls the token that opens an image its image token.
        token = getattr(tokenizer if model_type == "gemma3" else processor, name, None) or getattr(
            tokenizer, name, None
        )
        if name == "image_token":
            token = getattr(processor, "img_patch_token", None) or token
        setattr(config, key, tokenizer.convert_tokens_to_ids(str(token)) if token else VOCABULARY - 1 - number)
    kind = multimodal_class(config)
    with torch.device("meta"):
        size = kind(config).num_parameters()
    assert size < _MOST_PARAMETERS, f"{model_type} still has {size} parameters"
    torch.manual_seed(0)
    scramble(kind(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


class Reference:
    """transformers' model and processor for a checkpoint."""

    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        self.model = multimodal_class(config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.marks = marks_of(self.processor)

    def inputs(self, text, images=(), videos=(), audio=(), **options):
        """`videos` has the frames and the metadata of each."""
        files = {"images": [list(images)] if images else None, "audio": list(audio) or None}
        if videos:
            files |= {"videos": [frames for frames, _ in videos], "video_metadata": [facts for _, facts in videos]}
        inputs = self.processor(text=[text], **files, return_tensors="pt", **options)
        inputs.pop("labels", None)
        return {
            name: value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
            for name, value in inputs.items()
        }

    @torch.no_grad()
    def logits(self, inputs, answer):
        """Returns the logits at each place of the answer."""
        length = inputs["input_ids"].shape[1]
        longer = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([answer])], dim=1)}
        for name, value in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
            if name in inputs:
                longer[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)), value=value)
        return self.model(**inputs | longer, use_cache=False).logits[0, length - 1 : -1]

    def media_ids(self):
        """An answer must not hold these, since transformers would take them for the places of files."""
        added = self.processor.tokenizer.get_added_vocab().values()
        return [*(token_id for token_id in added if token_id < VOCABULARY), *range(VOCABULARY - 16, VOCABULARY)]
