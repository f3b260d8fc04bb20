"""The families that are an encoder alone, with the heads that each has for its tasks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.base.errors import StartupError
from headrace.models.families.modules import AttentionSpec, Block, Layer, MlpSpec, Rope
from headrace.models.families.reading import by_layer_type, for_each_layer, max_rope_positions
from headrace.models.families.spec import (
    FILL_MASK,
    SEQUENCE_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
    DecoderSpec,
    NotNativeError,
    TaskHead,
    WeightNames,
    activation_of,
)

_BERT_NAMES = WeightNames(
    prefixes=("bert.", "roberta."),
    embedding=("embeddings.word_embeddings",),
    position_embedding="embeddings.position_embeddings",
    type_embedding="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    layer="encoder.layer.{}.",
    final_norm=None,
)
_MPNET_BUCKETS = (32, 128)
_MPNET_POSITION_OFFSET = 2


def _encoder(config: Any, layers: tuple[Layer, ...], names: WeightNames, norm_eps: float) -> DecoderSpec:
    for key in ("is_decoder", "is_causal"):
        if value := getattr(config, key, False):
            raise StartupError(f"{key} is {value!r}, but {config.model_type} is supported only as an encoder")
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=layers,
        max_positions=config.max_position_embeddings,
        norm_eps=norm_eps,
        tied_embeddings=True,
        names=names,
        causal=False,
        generates=False,
        norm_bias=True,
    )


def _attention(config: Any, qkv: tuple[str, ...], out: str, has_bias: bool = True) -> AttentionSpec:
    num_heads = config.num_attention_heads
    head_dim = config.hidden_size // num_heads
    return AttentionSpec(num_heads, num_heads, head_dim, head_dim**-0.5, qkv, out, qkv_bias=has_bias, out_bias=has_bias)


def _bert_mlp(config: Any) -> Block:
    activation = activation_of(config, "hidden_act")
    mlp = MlpSpec(config.intermediate_size, activation, ("intermediate.dense",), "output.dense", gated=False, bias=True)
    return Block(mlp, residual_norm="output.LayerNorm")


def _bert(config: Any) -> DecoderSpec:
    if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
        raise StartupError(
            f"position_embedding_type is {kind!r}, but {config.model_type} is supported only with absolute positions"
        )
    qkv = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention = Block(_attention(config, qkv, "attention.output.dense"), residual_norm="attention.output.LayerNorm")
    layers = ((attention, _bert_mlp(config)),) * config.num_hidden_layers
    return replace(_encoder(config, layers, _BERT_NAMES, config.layer_norm_eps), token_types=config.type_vocab_size)


def _skipping_positions(spec: DecoderSpec, offset: int) -> DecoderSpec:
    return replace(spec, position_offset=offset, max_positions=spec.max_positions - offset)


def _roberta(config: Any) -> DecoderSpec:
    return _skipping_positions(_bert(config), config.pad_token_id + 1)


def _mpnet(config: Any) -> DecoderSpec:
    if config.relative_attention_num_buckets != _MPNET_BUCKETS[0]:
        raise NotNativeError(f"relative_attention_num_buckets is supported only as {_MPNET_BUCKETS[0]}")
    qkv = tuple(f"attention.attn.{projection}" for projection in "qkv")
    attention = Block(_attention(config, qkv, "attention.attn.o"), residual_norm="attention.LayerNorm")
    layers = ((attention, _bert_mlp(config)),) * config.num_hidden_layers
    names = replace(
        _BERT_NAMES, prefixes=("mpnet.",), type_embedding=None, relative_bias="encoder.relative_attention_bias"
    )
    spec = replace(_encoder(config, layers, names, config.layer_norm_eps), relative_buckets=_MPNET_BUCKETS)
    return _skipping_positions(spec, _MPNET_POSITION_OFFSET)


def _distilbert(config: Any) -> DecoderSpec:
    _ = config.sinusoidal_pos_embds  # It decides only how the stored table of positions was initialized.
    qkv = tuple(f"attention.{projection}_lin" for projection in "qkv")
    attention = Block(_attention(config, qkv, "attention.out_lin"), residual_norm="sa_layer_norm")
    activation = activation_of(config, "activation")
    mlp = MlpSpec(config.hidden_dim, activation, ("ffn.lin1",), "ffn.lin2", gated=False, bias=True)
    layers = ((attention, Block(mlp, residual_norm="output_layer_norm")),) * config.n_layers
    names = replace(_BERT_NAMES, prefixes=("distilbert.",), type_embedding=None, layer="transformer.layer.{}.")
    return _encoder(config, layers, names, norm_eps=1e-12)


def _modernbert(config: Any) -> DecoderSpec:
    attention = _attention(config, ("attn.Wqkv",), "attn.Wo", config.attention_bias)
    activation = activation_of(config, "hidden_activation")
    mlp = Block(MlpSpec(config.intermediate_size, activation, ("mlp.Wi",), "mlp.Wo", bias=config.mlp_bias), "mlp_norm")
    radii = by_layer_type(config, {"full_attention": None, "sliding_attention": config.local_attention // 2})
    ropes = for_each_layer(config, "layer_types", Rope)
    layers = tuple(
        # The first layer has no norm of its own, since it follows that of the embeddings.
        (Block(replace(attention, radius=radius, rope=rope), "attn_norm" if index else None), mlp)
        for index, (radius, rope) in enumerate(zip(radii, ropes, strict=True))
    )
    names = WeightNames(
        embedding=("embeddings.tok_embeddings",), embedding_norm="embeddings.norm", final_norm="final_norm"
    )
    spec = _encoder(config, layers, replace(names, head=("decoder",)), config.norm_eps)
    return replace(
        spec,
        rope_config=config,
        max_positions=max_rope_positions(config),
        norm_bias=config.norm_bias,
        centers_norms=True,
    )


def _nomic_bert(config: Any) -> DecoderSpec:
    attention = replace(
        _attention(config, ("attn.Wqkv",), "attn.out_proj", has_bias=False),
        head_dim=config.head_dim,
        scale=config.head_dim**-0.5,
        rope=Rope(),
    )
    mlp = MlpSpec(config.intermediate_size, activation_of(config, "hidden_act"), ("mlp.fc12", "mlp.fc11"), "mlp.fc2")
    layer = Block(attention, residual_norm="norm1"), Block(mlp, residual_norm="norm2")
    names = replace(
        _BERT_NAMES,
        prefixes=("nomic_bert.",),
        position_embedding=None,
        embedding_norm="emb_ln",
        layer="encoder.layers.{}.",
    )
    spec = _encoder(config, (layer,) * config.num_hidden_layers, names, config.layer_norm_eps)
    return replace(
        spec, rope_config=config, max_positions=max_rope_positions(config), token_types=config.type_vocab_size
    )


ENCODERS: dict[str, Callable[[Any], DecoderSpec]] = {
    "bert": _bert,
    "distilbert": _distilbert,
    "modernbert": _modernbert,
    "mpnet": _mpnet,
    "nomic_bert": _nomic_bert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
}


def _sequence_head(config: Any) -> TaskHead:
    match config.model_type:
        case "bert" | "nomic_bert":
            return TaskHead(config.num_labels, dense="pooler.dense")
        case "distilbert":
            return TaskHead(config.num_labels, dense="pre_classifier", activation="relu")
        case "modernbert":
            if config.classifier_pooling not in ("cls", "mean"):
                raise ValueError(f"classifier_pooling must be cls or mean, not {config.classifier_pooling!r}")
            return replace(_token_head(config), pooling=config.classifier_pooling)
        case "mpnet" | "roberta" | "xlm-roberta":
            return TaskHead(config.num_labels, ("classifier.out_proj",), dense="classifier.dense")
    return TaskHead(config.num_labels, ("score",), pooling="lasttoken")


def _token_head(config: Any) -> TaskHead:
    head = TaskHead(config.num_labels, pooling=None)
    if config.model_type != "modernbert":
        return head
    activation = activation_of(config, "classifier_activation")
    return replace(head, dense="head.dense", activation=activation, norm="head.norm")


def _masked_lm_head(config: Any, embedding: tuple[str, ...]) -> TaskHead:
    """A projection that is tied to the embedding may not be stored again."""

    def head(projection: str, dense: str, activation: str, norm: str, bias: str | None = None) -> TaskHead:
        tied = embedding if config.tie_word_embeddings else ()
        return TaskHead(config.vocab_size, (projection, *tied), dense, activation, norm, pooling=None, bias=bias)

    match config.model_type:
        case "bert" | "nomic_bert":
            transform = "cls.predictions.transform"
            activation = activation_of(config, "hidden_act")
            bias = "cls.predictions.bias"
            norm = "LayerNorm" if config.model_type == "bert" else "layer_norm"
            return head("cls.predictions.decoder", f"{transform}.dense", activation, f"{transform}.{norm}", bias)
        case "distilbert":
            return head("vocab_projector", "vocab_transform", activation_of(config, "activation"), "vocab_layer_norm")
        case "modernbert":
            return head("decoder", "head.dense", activation_of(config, "classifier_activation"), "head.norm")
    return head("lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.bias")


def with_task_head(spec: DecoderSpec, config: Any, task: str) -> DecoderSpec:
    """Adds the head that transformers' class for the task has. Of the decoders' heads, only the scores' is known."""
    if task == SEQUENCE_CLASSIFICATION:
        head = _sequence_head(config)
    elif config.model_type not in ENCODERS:
        raise NotNativeError(f"Headrace has no layers of its own for {task} on {config.model_type}")
    elif task == TOKEN_CLASSIFICATION:
        head = _token_head(config)
    else:
        assert task == FILL_MASK
        head = _masked_lm_head(config, spec.names.embedding)
    return replace(spec, task=task, task_head=head, generates=False)
