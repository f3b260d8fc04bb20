"""Tiny random checkpoints of the families with an encoder or a vision tower."""

import io
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from support.checkpoints import MINILM, TINY_VOCABULARY, randomised

_IDS = {"vocab_size": TINY_VOCABULARY, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
_T5 = {"d_model": 48, "d_kv": 20, "d_ff": 70, "num_layers": 2, "num_heads": 3, "relative_attention_max_distance": 24}
_BART = {"d_model": 48, "init_std": 0.2, "bos_token_id": 1} | {
    f"{side}_{name}": size
    for side, sizes in (("encoder", (1, 2, 56)), ("decoder", (2, 3, 70)))
    for name, size in zip(("layers", "attention_heads", "ffn_dim"), sizes, strict=True)
}
_LAYERS = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 3}
ENCODER_DECODERS = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART | {"max_position_embeddings": 200, "scale_embedding": True, "forced_eos_token_id": None}),
    "whisper": ("whisper", _BART | {"num_mel_bins": 8, "max_source_positions": 40, "begin_suppress_tokens": None}),
}
_ENCODER_SIZES = {
    "distilbert": {"hidden_dim": 70},
    "modernbert": {"num_hidden_layers": 3, "local_attention": 14, "global_attn_every_n_layers": 2}
    | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    "gemma3_text": {"use_bidirectional_attention": True, "sliding_window": 14, "num_key_value_heads": 1}
    | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0},
}
IMAGE_ID = 3


def write_encoder_decoder(folder, name, **changes):
    family, sizes = ENCODER_DECODERS[name]
    kind = transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForSeq2SeqLM
    model = randomised(kind, transformers.AutoConfig.for_model(family, **_IDS | sizes | changes))
    if family == "bart":
        model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    return model


def write_encoder(folder, family="bert", kind=transformers.AutoModel, **changes):
    sizes = _LAYERS | {"vocab_size": TINY_VOCABULARY, "max_position_embeddings": 100, "initializer_range": 0.2}
    sizes |= _ENCODER_SIZES.get(family, {})
    model = randomised(kind, transformers.AutoConfig.for_model(family, **sizes | changes))
    model.save_pretrained(folder)
    return model


def write_vision_model(folder, family, tokenizer=None, **changes):
    """Without a tokenizer, the words are w0, w1 and so on."""
    if tokenizer is None:
        special = ["<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        special += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        words = [*special, *(f"w{index}" for index in range(TINY_VOCABULARY - len(special)))]
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, additional_special_tokens=special)
    template = (
        "{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}w0"
    )
    text = _LAYERS | {"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.2, "pad_token_id": 0}
    sizes = {"text_config": text | changes, "vision_config": _LAYERS | {"image_size": 32, "patch_size": 4}}
    if family == "llava":
        pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        processor = transformers.LlavaProcessor(
            pictures, tokenizer, 4, "default", template, num_additional_image_tokens=1
        )
        sizes |= {"image_token_index": processor.image_token_id, "image_seq_length": 64}
    else:
        pictures = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        processor = transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=16, chat_template=template)
        sizes |= {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": 0}
    model = randomised(transformers.AutoModelForImageTextToText, transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def picture(seed, width=50, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def as_file(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


@torch.no_grad()
def vision_logits(model, processor, text, images, answer):
    """The length of the prompt, and transformers' logits at each place of the answer."""
    inputs = processor(text=text, images=[images] if images else None, return_tensors="pt")
    length, ids = inputs["input_ids"].shape[1], torch.cat([inputs["input_ids"], torch.tensor([answer])], dim=1)
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    return length, model(input_ids=ids, **pixels).logits[0, length - 1 : -1]


def random_rows(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def humming(seconds):
    """A voice-like sound, at Whisper's 16 kHz."""
    times = np.arange(round(seconds * 16000)) / 16000
    hum = sum(np.sin(2 * np.pi * 140 * overtone * times * (1 + times / 20)) / overtone for overtone in range(1, 9))
    return hum * np.sin(7 * times) / 9


def linked_copy(source, folder):
    """A copy of a checkpoint whose configs may be edited. Its weights are links."""

    def copy(origin, target):
        if origin.endswith(".safetensors"):
            Path(target).symlink_to(Path(origin).resolve())
        else:
            shutil.copyfile(origin, target)

    shutil.copytree(source, folder, copy_function=copy, dirs_exist_ok=True)
    return folder


def write_bert(folder, **changes):
    """Writes a tiny encoder with a real tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    write_encoder(folder, vocab_size=len(tokenizer), **changes)
    tokenizer.save_pretrained(folder)
    return folder
