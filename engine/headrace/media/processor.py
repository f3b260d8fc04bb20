"""Runs a checkpoint's own processor on one file, which gives the file's tokens and the inputs of its tower."""

import copy
import logging
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.models.auto.processing_auto import processor_class_from_name
from transformers.utils import is_torchvision_available
from transformers.video_utils import VideoMetadata

from headrace.api.media_options import MediaOptions
from headrace.base.errors import RequestError, first_line
from headrace.media.files.pool import FileDecoders
from headrace.media.processor_options import options_by_part
from headrace.protocol.media import MEDIA_LIMITS, MediaFile
from headrace.protocol.model_info import MediaInfo

logger = logging.getLogger(__name__)

_PARTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
_NEEDS_TORCHVISION = "transformers' video processors need torchvision, which is not installed"
_SAMPLING_OPTIONS = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames")
_FEWER_FRAMES = "a lower fps or num_frames in mm_processor_kwargs takes fewer"


@dataclass(frozen=True)
class ProcessedMedia:
    file: MediaFile
    token_ids: list[int]
    """The tokens that replace the file's placeholder in a prompt."""
    inputs: dict[str, Any]
    """The model's inputs for a batch of one prompt, which is those tokens and then one token of text."""


def _load(folder: str, model_config: Any) -> Any:
    """Without torchvision, transformers would load no processor that has a part for video, even for images."""
    if is_torchvision_available():
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    name = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("processor_class")
    base: Any = processor_class_from_name(name) if name else transformers.PROCESSOR_MAPPING[type(model_config)]
    attributes = base.get_attributes()
    if "video_processor" not in attributes:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    class WithAbsentVideo(base):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if argument is None else super().check_argument_for_proper_class(name, argument)

        def __repr__(self) -> str:
            return str(base.__name__)

    class PartsLoader(base):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in attributes if name != "video_processor"]

        @classmethod
        def from_dict(cls, parts: dict[str, Any], **options: Any) -> Any:
            return WithAbsentVideo.from_dict(parts | {"video_processor": None}, **options)

    return PartsLoader.from_pretrained(folder, trust_remote_code=False)


class Processor:
    """Any thread may call it. Files are decoded side by side, and then processed in turn."""

    def __init__(self, folder: str, model_config: Any, limits: MediaOptions) -> None:
        self._processor = _load(folder, model_config)
        self._limits = limits
        self._decoders = FileDecoders(limits)
        self._lock = threading.Lock()
        tokenizer = self._processor.tokenizer
        self._end = str(tokenizer.eos_token or tokenizer.pad_token)
        self._placeholders = {}
        placeholder_ids: dict[str, int] = {}
        refusals = {}
        for kind, part in _PARTS.items():
            token = getattr(self._processor, f"{kind}_token", None)
            token_ids = tokenizer.encode(str(token), add_special_tokens=False) if token else []
            if len(token_ids) != 1 or not hasattr(self._processor, part) or token_ids[0] in placeholder_ids.values():
                continue
            self._placeholders[kind] = str(token)
            placeholder_ids[kind] = token_ids[0]
            if getattr(self._processor, part) is None:
                refusals[kind] = _NEEDS_TORCHVISION
        counts = {kind: getattr(limits, MEDIA_LIMITS[kind]) for kind in placeholder_ids if kind not in refusals}
        start_id, end_id = (getattr(self._processor, f"vision_{side}_token_id", None) for side in ("start", "end"))
        frame = None if start_id is None or end_id is None else (start_id, end_id)
        self.info = MediaInfo(placeholder_ids, counts, refusals, frame)
        if counts.get("image") and not self._leaves_text_alone():
            refusals["image"] = "this model's processor changes the text that follows an image"
            del counts["image"]
        if counts.get("image", 0) > 1 and not self._treats_images_apart():
            logger.warning("a request may have only one image, since this model's processor treats several together")
            counts["image"] = 1

    def options_by_kind(self, given: Mapping[str, Any], kinds: Iterable[str]) -> dict[str, dict[str, Any]]:
        kinds = list(dict.fromkeys(kinds))
        parts = [getattr(self._processor, _PARTS[kind]) for kind in kinds]
        return dict(zip(kinds, options_by_part(given, parts, self._limits), strict=True))

    def process(self, file: MediaFile, is_framed: bool, options: dict[str, Any]) -> ProcessedMedia:
        text = self._placeholders[file.kind]
        if is_framed:
            text = self._processor.vision_start_token + text + self._processor.vision_end_token
        try:
            read = {"image": self._image_arguments, "video": self._video_arguments, "audio": self._audio_arguments}
            inputs = self._call(text + self._end, read[file.kind](file, options))
        except (RequestError, MemoryError):
            raise
        except Exception as error:  # A processor refuses a file with errors of many types.
            raise RequestError(f"{file.name} was refused by the checkpoint's processor: {first_line(error)}") from None
        return ProcessedMedia(file, inputs["input_ids"][0, :-1].tolist(), inputs)

    def _call(self, text: str, arguments: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            return dict(self._processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments))

    def _probe(self, text: str) -> list[int]:
        """Returns the tokens of a text with a blank image for each placeholder, and with one token that ends it."""
        images = [Image.new("RGB", (224, 224))] * text.count(self._placeholders["image"])
        token_ids: list[int] = self._call(text + self._end, {"images": [images]})["input_ids"][0].tolist()
        return token_ids

    def _spell_the_same(self, one: list[int], other: list[int]) -> bool:
        """Line breaks merge into one token where two texts meet."""
        decode = self._processor.tokenizer.decode
        return one == other or decode(one) == decode(other)

    def _leaves_text_alone(self) -> bool:
        placeholder = self._placeholders["image"]
        word = self._processor.tokenizer.encode(placeholder + "word" + self._end, add_special_tokens=False)[1:]
        return self._spell_the_same(self._probe(placeholder + "word"), self._probe(placeholder)[:-1] + word)

    def _treats_images_apart(self) -> bool:
        """Whether an image has the same tokens beside another as alone. Some processors number them or tile less."""
        placeholder = self._placeholders["image"]
        alone = self._probe(placeholder)
        return self._spell_the_same(self._probe(2 * placeholder), alone[:-1] + alone)

    def _image_arguments(self, file: MediaFile, options: dict[str, Any]) -> dict[str, Any]:
        image = self._decoders.image(file.name, file.content)
        if not getattr(self._processor.image_processor, "do_convert_rgb", False):
            image = load_image(image)  # Such a processor relies on this function to hand it RGB.
        return {"images": [[image]], "images_kwargs": options}

    def _audio_arguments(self, file: MediaFile, options: dict[str, Any]) -> dict[str, Any]:
        sampling_rate = self._processor.feature_extractor.sampling_rate
        samples = self._decoders.audio(file.name, file.content, sampling_rate).copy()
        # By default, some processors drop all that follows the first 30 seconds.
        return {"audio": [samples], "audio_kwargs": {"sampling_rate": sampling_rate, "truncation": False}}

    def _video_arguments(self, file: MediaFile, options: dict[str, Any]) -> dict[str, Any]:
        facts = self._decoders.video_facts(file.name, file.content)
        metadata = VideoMetadata(facts.num_frames, facts.fps, facts.width, facts.height, facts.num_frames / facts.fps)
        indices = self._sample_frames(metadata, options)
        limits = self._limits
        if not 0 < len(indices) <= limits.max_video_frames:
            raise RequestError(
                f"{file.name} gives {len(indices)} frames; the limit is {limits.max_video_frames} "
                f"(max_video_frames), and {_FEWER_FRAMES}"
            )
        if (num_pixels := len(indices) * facts.width * facts.height) > limits.max_video_pixels:
            raise RequestError(
                f"{file.name} gives frames of {num_pixels} pixels in all; the limit is {limits.max_video_pixels} "
                f"(max_video_pixels), and {_FEWER_FRAMES}"
            )
        frames = self._decoders.frames(file.name, file.content, indices).copy()
        metadata.frames_indices = indices
        metadata.height, metadata.width = frames.shape[1:3]
        others = {name: value for name, value in options.items() if name not in _SAMPLING_OPTIONS}
        fixed = {"do_sample_frames": False, "video_metadata": [metadata], "input_data_format": "channels_last"}
        return {"videos": [frames], "videos_kwargs": others | fixed}

    def _sample_frames(self, metadata: VideoMetadata, options: dict[str, Any]) -> list[int]:
        """Asks the processor which frames it would take, so that only those need to be kept."""
        part = self._processor.video_processor
        given = {name: value for name, value in options.items() if name in _SAMPLING_OPTIONS}
        is_asked_for = bool(given.keys() - {"do_sample_frames"})
        if not given.get("do_sample_frames", part.do_sample_frames or is_asked_for):
            if is_asked_for:
                raise RequestError(f"mm_processor_kwargs has do_sample_frames false, so {_listed(given)} cannot apply")
            return list(range(metadata.total_num_frames))
        # A processor's own rate and its own count exclude each other, so the request's choice replaces both.
        settings = dict.fromkeys(("fps", "num_frames")) | given if given.keys() & {"fps", "num_frames"} else given
        sampler = copy.copy(part)
        vars(sampler).update(settings)
        arguments = {name: getattr(sampler, name, None) for name in sampler.valid_kwargs.__annotations__}
        indices: list[int] = np.asarray(sampler.sample_frames(metadata=metadata, **arguments)).astype(int).tolist()
        return indices


def _listed(options: Mapping[str, Any]) -> str:
    return ", ".join(sorted(options.keys() - {"do_sample_frames"}))
