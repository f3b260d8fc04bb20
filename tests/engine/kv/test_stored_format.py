"""The stored KV format. If one of these tests fails, the blocks that users have stored are no longer found.

The digests were computed with the code of release 3341246. They are the same on every processor, since the reference
kernels have one layout, and since these RoPE frequencies are powers of two.
"""

import pytest
import torch

from headrace import ExecutorConfig
from headrace.kv.manager import KvCacheManager
from headrace.kv.storage.entries import EntryFormat
from headrace.kv.tiers import KvTiers
from headrace.models.families.configs import describe_decoder
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.protocol.kv_layout import KvLayout
from headrace.runner.kv_identity import kv_identity
from headrace_kernels.backends import open_kernels

ROPE = {"rope_type": "default", "rope_theta": 256.0}
DECODER = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "rope_parameters": ROPE}
GROUPED = DECODER | {"num_key_value_heads": 1, "head_dim": 4, "intermediate_size": 12}
CONFIGS = {
    "llama": DECODER,
    "gemma2": GROUPED | {"sliding_window": 64, "query_pre_attn_scalar": 4},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2},
    "bart": {"d_model": 16, "encoder_attention_heads": 1, "decoder_attention_heads": 4, "scale_embedding": True},
}
IDENTITIES = {
    "llama": "3307c31a9cd90b75ed7d7c0497c5cd122849444693cc9c801ca99e9df6bdc3ca",
    "gemma2": "f5b4bd4ff8188100d571c8990b481298a1e121388c6cb4b0335e542ebc416194",
    "mixtral": "2dcbbf7f2ed8a62a198786365c4dd132d2badbd8f049895fe10626b3cb4b6491",
    "qwen3_moe": "4dd0085e783b1e54ce6bc3a028cd62dcf958ad084b703a4c226d89a04b453fa2",
    "t5": "d072e6555936e4db1824ab23116a12a048dc0ac2e6310755d36267fc902a9606",
    "bart": "c0cc19fe40fc7f5bf3d750f2e3c15f1c15554f12839d42daaef4867c3ef0a2ee",
}
COMPACT_IDENTITY = "dddcf9212282db76ba83991615dd117913a5aa8cad6eb47291f39e212edeb79c"
BLOCK_HASHES = [
    ([], "74a463c7f90d17f345853b18fe2b8e15e51dc211e2632120ca4f295dcd9726f700"),
    (["salt"], "70952749746569c30dd21d87416a1ac314876555172ae41a318867abe044c70700"),
    (["salt", b"adapter"], "dce3ec62064986f170d406f8cd44358f0480e7f62699463a24c2e61e963a130e00"),
    ([None, b"", {0: b"image"}], "9163b369def8391560ca2c6d8b6c4c3404a20bfe732ac44abdfb150c0419649d00"),
]


def identity_of(model_type, quantization="none", **options):
    spec = describe_decoder({"model_type": model_type} | CONFIGS[model_type])
    kernels = open_kernels("reference", torch.device("cpu"), torch.bfloat16)
    cache_spec = KvCacheSpec.of(spec, ExecutorConfig(**options).cache_config, kernels, False)
    return kv_identity("weights", spec, cache_spec, kernels, quantization)


def second_block_hash(*arguments):
    """The hash of a second block also covers the first. The arguments are a salt, a context and marks."""
    manager = KvCacheManager(KvTiers(2), KvLayout(), reuse=True)
    blocks = manager.empty_blocks(*arguments)
    manager.allocate_slots(blocks, 64)
    manager.cache_blocks(blocks, list(range(64)), 64)
    return manager.pool.block_hashes[blocks.block_tables[0][1]]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_models_identity_is_the_releases(model_type):
    assert identity_of(model_type).hex() == IDENTITIES[model_type]


def test_quantization_windows_and_sinks_enter_the_identity_as_in_the_release():
    identity = identity_of("llama", "int8", kv_cache_dtype="int8", max_attention_window=[64, 96], sink_token_length=4)
    assert identity.hex() == COMPACT_IDENTITY


@pytest.mark.parametrize(("arguments", "wanted"), BLOCK_HASHES, ids=["plain", "salt", "context", "marks"])
def test_a_block_hash_is_the_releases(arguments, wanted):
    assert second_block_hash(*arguments).hex() == wanted


def test_an_entry_has_the_key_and_the_bytes_of_format_version_1():
    identity = identity_of("llama")
    entries = EntryFormat(identity, 3)
    key = entries.key(second_block_hash("salt"))
    assert key == "e3579234fe61505f9e5f3cb55dd374eda4f6efe959d66ca67409b72cdeafa8f8"
    entry = b"HEADRACE\1\0\0\0" + identity + bytes.fromhex(key + "c2412435") + b"abc"
    assert entries.pack(key, entries.unpack(key, entry)) == entry
