"""Finds the head for multi-token prediction that a checkpoint stores beside its layers."""

from dataclasses import replace

from headrace.models.families.modules import AttentionSpec
from headrace.models.heads.spec import LayerHeadSpec
from headrace.models.layers.loader import stored_name
from headrace.models.layers.recorder import FINAL_STATES
from headrace.models.loading import Model


def find_mtp(model: Model) -> LayerHeadSpec | None:
    """Returns the first MTP layer, in Qwen's layout or in that of DeepSeek and GLM. It drafts at every depth."""
    spec = model.spec
    if model.reopen is None or not spec.generates or spec.encoder or spec.streams or spec.needs_token_ids:
        return None
    after_last = spec.names.layer.format(spec.num_layers)
    # Each layout has the prefix of the layer, the projection, and the norms of the embedding, the state and the result.
    layouts = [
        ("mtp.layers.0.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"),
        tuple(after_last + name for name in ("", "eh_proj", "enorm", "hnorm", "shared_head.norm")),
    ]
    for layer_prefix, projection, embedding_norm, hidden_norm, final_norm in layouts:
        if stored_name(model.weights, spec, f"{projection}.weight") not in model.weights:
            continue
        mixers = (layer[0] for layer in reversed(spec.layers))
        attention = next(
            block for block in mixers if isinstance(block.module, AttentionSpec) and block.module.earlier_layer is None
        )
        names = replace(spec.names, layer=layer_prefix, final_norm=final_norm, embedding=(), head=())
        decoder = replace(spec, layers=((attention, spec.layers[-1][-1]),), names=names)
        return LayerHeadSpec(
            False, decoder, model.reopen, (FINAL_STATES,), projection, embedding_norm, hidden_norm, spec.hidden_size
        )
    return None
