"""Each image-text type of the installed transformers, shrunk, gives transformers' logits or is refused by name."""

import numpy as np
import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from headrace import ExecutorConfig, RequestError, StartupError
from headrace.models.loading import open_model
from support.checkpoints import assert_close, logits_of
from support.encoders import as_file, picture
from support.library import open_executor
from support.multimodal import Reference, write_multimodal

# Refusing everything would pass the sweep, so these types must be served.
SERVED = (
    "gemma3",
    "gemma4",
    "glm4v",
    "internvl",
    "lfm2_vl",
    "llava",
    "llava_next",
    "mistral3",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_vl",
    "qwen4",
)
_IMAGES = [picture(0, 150, 100), picture(1, 70, 130)]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES))
def test_an_image_text_type_is_right_or_refused_by_name(tmp_path, model_type, record_property):
    try:
        reference = Reference(write_multimodal(tmp_path, model_type))
        mark = reference.marks["image"]
        texts = [f"See\n{mark}\nnow.", f"Compare {mark} with {mark}."]
        inputs = [reference.inputs(text, _IMAGES[: number + 1]) for number, text in enumerate(texts)]
        assert reference.logits(inputs[0], [5]).isfinite().all()
    except Exception as error:
        assert model_type not in SERVED
        pytest.skip(f"transformers does not run its tiny version: {error!r}"[:300])

    bans = dict.fromkeys(reference.media_ids(), -np.inf)
    asked = {"max_tokens": 3, "ignore_eos": True, "return_generation_logits": True, "logit_bias": bans}
    outcome = "served"
    try:
        with open_executor(tmp_path, dtype="float32", max_num_tokens=256, max_batch_size=2) as executor:
            for number, (text, own_inputs) in enumerate(zip(texts, inputs, strict=True)):
                result = executor.generate(text, images=list(map(as_file, _IMAGES[: number + 1])), **asked)
                assert result.num_input_tokens == own_inputs["input_ids"].shape[1]
                assert_close(logits_of(result), reference.logits(own_inputs, result.token_ids), 1e-3)
    except StartupError as error:
        outcome = f"refused: {error}"
    except RequestError as error:
        outcome = "served" if "the limit is 1 (max_images)" in str(error) else f"text only: {error}"
    assert not outcome.startswith("text only") or "images" in outcome, outcome
    assert outcome == "served" or model_type not in SERVED, outcome
    if outcome == "served":
        outcome = "native" if open_model(str(tmp_path), ExecutorConfig().load_config).module is None else "transformers"
    record_property("outcome", outcome)
