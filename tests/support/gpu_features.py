"""Small engines and requests that together reach every part of the engine that has code of its own for a GPU."""

from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForTokenClassification

from support.checkpoints import TINY_VOCABULARY, assert_close, random_ids, write_speaking, write_tiny
from support.encoders import as_file, picture, random_rows, write_encoder, write_encoder_decoder, write_vision_model
from support.families import HYBRIDS
from support.heads import Eagle3, Mtp
from support.library import open_executor, request, run_together
from support.processors import REGISTERED

PROMPT = random_ids(9, seed=0)
SCORED = {"max_tokens": 3, "ignore_eos": True, "return_generation_logits": True}
ONE_LAYER = {"num_hidden_layers": 1}
SMALL = {"max_batch_size": 2, "max_num_tokens": 16}
_RANK = 8
_HIDDEN = 72


@dataclass(frozen=True)
class Feature:
    write_model: object
    """It takes a folder. It may return more options for the engine."""
    rounds: list
    """The requests of a round are sent together, once those of the round before have ended."""
    options: dict = field(default_factory=dict)

    def prepare(self, folder):
        """Writes the model, and returns the engine's options."""
        more = self.write_model(folder)
        return self.options | (more if isinstance(more, dict) else {})


def _llama(folder):
    write_tiny(folder, **ONE_LAYER)


def _with_draft_model(folder):
    return {"draft_model": write_tiny(folder, **ONE_LAYER)}


def _with_medusa_heads(folder):
    write_tiny(folder, **ONE_LAYER)
    head = torch.randn(TINY_VOCABULARY, _HIDDEN, generator=torch.Generator().manual_seed(0))
    (folder / "heads").mkdir()
    save_file({"0.0.weight": head}, folder / "heads" / "medusa_lm_head.safetensors")
    return {"draft_model": folder / "heads"}


def _with_eagle_head(folder):
    Eagle3(write_tiny(folder, **ONE_LAYER), folder / "head", "speculators", token_ids=[5, 6])
    return {"draft_model": folder / "head"}


def _with_mtp_head(folder):
    Mtp(write_tiny(folder, **ONE_LAYER))


def _drafts_by(method):
    limit = {} if method in ("lookahead", "medusa") else {"max_draft_tokens": 2}
    return {"speculation": method, "adaptive_drafts": False} | limit


def _with_storage(folder):
    write_tiny(folder, **ONE_LAYER)
    return {"storage": str(folder / "blocks")}


def _adapter(number):
    weights = np.random.default_rng(number).normal(0, 0.1, (1, 2 * _RANK * _HIDDEN))
    return {"lora_task_id": number, "lora_weights": weights, "lora_config": [[1, 0, _RANK]]}


_EDITS = {"logit_bias": {9: 2.0}, "allowed_token_ids": list(range(5, 60)), "bad_token_sequences": [[7], [8, 9]]}
_LOGPROBS = {"logprobs": 2, "prompt_logprobs": 1, "presence_penalty": 0.5, "return_hidden_states": True}
_DRAFTING = [[request([5, 6, 7] * 3, **SCORED | {"max_tokens": 6, "allowed_token_ids": [5, 6, 7]})]]
_LONG_PROMPTS = [random_ids(34, seed) for seed in (1, 2, 1)]

_PICTURES = [as_file(picture(seed)) for seed in range(3)]
FEATURES = {
    "edits and log-probs": Feature(
        _llama,
        [
            [request(PROMPT, **SCORED | _EDITS), request(PROMPT[:4], **SCORED | _LOGPROBS)],
            [request(PROMPT[:3], **SCORED, temperature=0.8, seed=1, top_p=0.9, top_p_decay=0.5)],
            [request([5, 211, 6], **SCORED, prompt_embedding_table=random_rows(1, _HIDDEN))],
        ],
    ),
    "a custom processor": Feature(
        _llama, [[request(PROMPT[:3], **SCORED, logits_processors=["only_even"])]], {"logits_processors": REGISTERED}
    ),
    "beams and forks": Feature(
        _llama,
        [[request(PROMPT, **SCORED, beam_width=2)], [request(PROMPT[:5], **SCORED, n=2, temperature=1, seed=0)]],
    ),
    "a grammar": Feature(
        lambda folder: write_speaking(folder, **ONE_LAYER),
        [[request("ab", max_tokens=5, logprobs=1, structured_outputs={"regex": "[a-f]{4}"}), request("cd", **SCORED)]],
    ),
    "adapters": Feature(
        _llama,
        [[request(PROMPT[:4], **SCORED | use) for use in ({}, _adapter(1), _adapter(2), _adapter(3))]],
        {"max_loras": 2, "max_lora_rank": _RANK},
    ),
    "experts and streamed weights": Feature(
        lambda folder: write_tiny(folder, "mixtral", num_local_experts=3, **ONE_LAYER),
        [[request(PROMPT, **SCORED, return_routed_experts=True)]],
        {"gpu_weights_percent": 0.5},
    ),
    "recurrent state": Feature(
        lambda folder: write_tiny(
            folder, **HYBRIDS["lfm2"] | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
        ),
        [
            [request(_LONG_PROMPTS[0], **SCORED | {"max_tokens": 1})],
            [request(_LONG_PROMPTS[0], **SCORED, n=2, temperature=1, seed=0)],
        ],
    ),
    "transformers' layers": Feature(
        lambda folder: write_tiny(folder, "olmo2", **ONE_LAYER), [[request(PROMPT, **SCORED)]]
    ),
    "prompt lookup": Feature(_llama, _DRAFTING, _drafts_by("ngram")),
    "lookahead": Feature(_llama, _DRAFTING, _drafts_by("lookahead")),
    "a draft model": Feature(_with_draft_model, [[request(PROMPT, **SCORED)]], _drafts_by("draft")),
    "Medusa": Feature(_with_medusa_heads, _DRAFTING, _drafts_by("medusa")),
    "EAGLE-3": Feature(_with_eagle_head, _DRAFTING, _drafts_by("eagle3")),
    "MTP with a tree": Feature(
        _with_mtp_head, _DRAFTING, _drafts_by("mtp") | {"eagle_choices": [[0, 0], [1, 0]], "max_draft_tokens": 4}
    ),
    "the host tier": Feature(
        _llama,
        [[request(prompt, **SCORED | {"max_tokens": 1})] for prompt in _LONG_PROMPTS],
        {"kv_cache_tokens": 64, "host_cache_bytes": "1MiB"},
    ),
    "storage": Feature(
        _with_storage,
        [[request(prompt, **SCORED | {"max_tokens": 1})] for prompt in _LONG_PROMPTS],
        {"kv_cache_tokens": 64},
    ),
    "T5": Feature(
        lambda folder: write_encoder_decoder(folder, "t5", num_layers=1),
        [[request(PROMPT, **SCORED), request(PROMPT[:2], **SCORED)]],
        {"max_model_len": 16},
    ),
    "Whisper": Feature(
        lambda folder: write_encoder_decoder(folder, "whisper", decoder_layers=1, max_source_positions=8),
        [[request([1], **SCORED, encoder_input_features=random_rows(16, 8))]],
    ),
    "BERT": Feature(lambda folder: write_encoder(folder, **ONE_LAYER), [[request(PROMPT), request(PROMPT[:3])]]),
    "ModernBERT's labels for tokens": Feature(
        lambda folder: write_encoder(
            folder, "modernbert", AutoModelForTokenClassification, num_hidden_layers=2, local_attention=6
        ),
        [[request(PROMPT), request(PROMPT[:3])]],
    ),
    "an image": Feature(
        lambda folder: write_vision_model(folder, "llava", **ONE_LAYER),
        # The second round takes one image from the encoder cache, and the tower gets two others together.
        [
            [request("<image> w1", **SCORED | {"max_tokens": 1}, images=[as_file(picture(0))])],
            [request("w2 <image><image><image>", max_tokens=1, logprobs=1, images=_PICTURES)],
        ],
    ),
}


def assert_agrees_with_the_reference(name, folder, device):
    """Serves one of `FEATURES` on a GPU, and with the reference kernels on the CPU."""
    feature = FEATURES[name]
    options = feature.prepare(folder)
    wanted = _serve(folder, feature, options | {"device": "cpu", "kernels": "reference"})
    results = _serve(folder, feature, options | {"device": device})
    for result, other in zip(results, wanted, strict=True):
        assert [one.token_ids for one in result.completions] == [one.token_ids for one in other.completions]
        assert_close(_numbers_of(result), _numbers_of(other))
    if "speculation" in options:
        assert results[0].drafts.num_drafted
    if tier := {"the host tier": "host", "storage": "storage"}.get(name):
        assert results[-1].metrics.cached_tokens[tier] == 32


def _serve(folder, feature, options):
    with open_executor(folder, **SMALL | options) as executor:
        return [result for requests in feature.rounds for result in run_together(executor, requests)]


def _numbers_of(result):
    positions = [position for completion in result.completions for position in completion.scores]
    arrays = [array for position in positions for array in (position.logits, position.hidden_state)]
    arrays += [
        [one.logprob for one in (position.chosen, *position.others)] for position in positions + result.prompt_scores
    ]
    arrays += [result.embedding, result.token_logits, result.routed_experts]
    return np.concatenate([np.ravel(array) for array in arrays if array is not None])
