"""llama.cpp, one request after another, on a Llama checkpoint. Answers each line of requests with their counts."""

import json
import os
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import safetensors


def _read_bfloat16(path: Path) -> dict[str, np.ndarray]:
    return {
        name: (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16)
        .view(np.float32)
        .reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def _write_gguf(checkpoint: Path, path: str, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in _read_bfloat16(checkpoint / "model.safetensors").items():
        # llama.cpp rotates neighboring dimensions, where transformers rotates halves.
        if count := heads.get(name.split(".")[-2]):
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        own = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _generate(model: llama_cpp.Llama, prompt: list[int], count: int) -> int:
    """Bypasses the wrapper's own sampler, which would add its Python to llama.cpp's time."""
    model.reset()
    answer: list[int] = []
    while len(answer) < count:
        model.eval(answer[-1:] or prompt)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
        answer.append(int(logits.argmax()))
    return len(answer)


def main(checkpoint: str, quantization: str) -> None:
    kind = gguf.GGMLQuantizationType.F16 if quantization == "none" else gguf.GGMLQuantizationType.Q8_0
    threads = len(os.sched_getaffinity(0))
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        _write_gguf(Path(checkpoint), file.name, kind)
        sizes = {"n_ctx": 4096, "n_threads": threads, "n_threads_batch": threads}
        model = llama_cpp.Llama(file.name, use_mmap=False, flash_attn=True, verbose=False, **sizes)
    for line in sys.stdin:
        print(json.dumps([_generate(model, *request) for request in json.loads(line)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
