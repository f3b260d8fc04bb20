"""The arguments that a request may give to the checkpoint's processor. None can make it do much more work."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.api.media_options import MediaOptions
from headrace.base.errors import RequestError
from headrace.base.messages import unknown_name
from headrace.base.option_types import Flag, Integer, JsonObject, Number, OptionType

_MAX_TILES = 64
_MAX_SOFT_TOKENS = 4096
_FLAGS = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches", "do_sample_frames")
_TILE_COUNTS = ("min_patches", "max_patches", "min_tiles", "max_tiles", "pan_and_scan_max_num_crops")
_FRAME_COUNTS = ("num_frames", "min_frames", "max_frames")


def _own_sizes(part: Any) -> dict[str, int]:
    return {key: value for key, value in dict(getattr(part, "size", None) or {}).items() if isinstance(value, int)}


def _supported(part: Any, limits: MediaOptions) -> dict[str, OptionType]:
    """Returns the options that this image or video processor has. A size may not exceed the largest of its own."""
    pixels = Integer(1, max(_own_sizes(part).values(), default=1))
    kinds: dict[str, OptionType] = {
        **dict.fromkeys(_FLAGS, Flag()),
        **dict.fromkeys(_TILE_COUNTS, Integer(1, _MAX_TILES)),
        **dict.fromkeys(_FRAME_COUNTS, Integer(1, limits.max_video_frames)),
        "min_pixels": pixels,
        "max_pixels": pixels,
        "size": JsonObject(),
        "max_soft_tokens": Integer(1, _MAX_SOFT_TOKENS),
        "pan_and_scan_min_crop_size": Integer(1),
        "pan_and_scan_min_ratio_to_activate": Number(0, math.inf),
        "fps": Number(0, 1000, above_lowest=True),
    }
    declared = getattr(getattr(part, "valid_kwargs", None), "__annotations__", {})
    return {name: kind for name, kind in kinds.items() if name in declared}


def _checked(name: str, value: Any, kind: OptionType) -> Any:
    try:
        return kind.convert(value)
    except (ValueError, OverflowError) as error:
        raise RequestError(f"mm_processor_kwargs is not valid: {kind.error_message(name, value, error)}") from None


def _checked_size(given: Mapping[str, Any], part: Any) -> dict[str, int]:
    own = _own_sizes(part)
    if unknown := given.keys() - own.keys():
        raise RequestError(f"mm_processor_kwargs has a size with an {unknown_name('key', min(unknown), own)}")
    return own | {key: _checked(f"size.{key}", value, Integer(1, max(own.values()))) for key, value in given.items()}


def options_by_part(given: Mapping[str, Any], parts: Sequence[Any], limits: MediaOptions) -> list[dict[str, Any]]:
    """Gives each of the processor's parts the options that it has. Each option must apply to at least one."""
    supported = [_supported(part, limits) for part in parts]
    known = {name for kinds in supported for name in kinds}
    if unknown := given.keys() - known:
        raise RequestError(
            f"mm_processor_kwargs has {min(unknown)!r}, which cannot be applied to this request's files; "
            f"these can: {', '.join(sorted(known)) or 'none'}"
        )
    results = []
    for part, kinds in zip(parts, supported, strict=True):
        options = {name: _checked(name, value, kinds[name]) for name, value in given.items() if name in kinds}
        if "size" in options:
            options["size"] = _checked_size(options["size"], part)
        if options.keys() & {"min_pixels", "max_pixels"}:
            # Some processors pass over one of these unless they get both.
            own = _own_sizes(part)
            options = {"min_pixels": own.get("shortest_edge"), "max_pixels": own.get("longest_edge")} | options
        results.append(options)
    return results
