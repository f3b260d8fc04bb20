"""Tiny checkpoints whose config changes what their model type usually computes."""

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from support.checkpoints import edit_json, write_speaking, write_tiny

SHORT_CONTEXT = 64
DENSE_SPARSITY = {
    "quant_method": "compressed-tensors",
    "version": "0.9.0",
    "sparsity_config": {
        "format": "dense",
        "global_sparsity": 0.5,
        "sparsity_structure": "2:4",
        "registry_requires_subclass": False,
        "targets": ["Linear"],
        "ignore": ["lm_head"],
    },
}


def write_bidirectional_embedder(folder):
    """Returns sentence-transformers' model, which it has saved in `folder / "embedder"`."""
    # Qwen2's tokenizer class adds a padding token to the 256 bytes.
    base = write_tiny(write_speaking(folder / "base"), "qwen2", vocab_size=260, is_causal=False)
    SentenceTransformer(modules=[Transformer(str(base)), Pooling(72)], device="cpu").save(str(folder / "embedder"))
    return SentenceTransformer(str(folder / "embedder"), device="cpu")


def write_phi4_mini(folder):
    """Writes a model with partial RoPE, LongRoPE and a window that its context never reaches."""
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]}
    return write_tiny(
        folder,
        "phi3",
        hidden_size=96,
        pad_token_id=0,
        tie_word_embeddings=True,
        max_position_embeddings=2**17,
        original_max_position_embeddings=SHORT_CONTEXT,
        sliding_window=2**18,
        rope_parameters={"rope_type": "longrope", "rope_theta": 10000.0, "partial_rotary_factor": 0.75, **factors},
    )


def write_llama_with_own_code(folder):
    """The checkpoint's code negates the logits, so no answer can be mistaken for the built-in class's."""
    write_tiny(folder)
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n"
        "    def forward(self, *args, **kwargs):\n"
        "        result = super().forward(*args, **kwargs)\n"
        "        result.logits = -result.logits\n"
        "        return result\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.OwnForCausalLM"})
    return folder
