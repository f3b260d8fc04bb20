"""Transcribes a recording window by window, as transformers does. To the engine, each window is a request."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from headrace.base.errors import RequestError
from headrace.protocol.model_info import GenerationConstraints, ModelInfo
from headrace.protocol.output import EngineOutput, Finish, RequestSummary, TranscriptUpdate
from headrace.protocol.request import EncoderInput, EngineRequest, LogitsParams
from headrace_kernels.scoring import entries_of

if TYPE_CHECKING:
    from headrace.media.whisper import Spectrogram, WhisperTower

_FRAMES_PER_TIMESTAMP = 2


@dataclass
class _Window:
    """What the engine has generated for one window."""

    num_opening_tokens: int
    token_ids: list[int] = field(default_factory=list)
    scores: list[bytes] = field(default_factory=list)
    num_passed_on: int = 0
    finish: Finish | None = None


def split_segments(token_ids: list[int], zero_id: int, num_frames: int) -> tuple[list[tuple[int, int, range]], int]:
    """Returns the start frame, the end frame and the tokens of each whole segment, and the frames that are done.

    Two timestamps in a row divide segments. If the window ends inside a segment, the next starts where that did.
    """

    def frame(index: int) -> int:
        return (token_ids[index] - zero_id) * _FRAMES_PER_TIMESTAMP

    is_time = [token_id >= zero_id for token_id in token_ids]
    cuts = [index for index in range(1, len(token_ids)) if is_time[index - 1] and is_time[index]]
    if not cuts:
        times = [frame(index) for index in range(len(token_ids)) if is_time[index]]
        return [(0, (times or [0])[-1] or num_frames, range(len(token_ids)))], num_frames
    is_complete = is_time[-2:] == [False, True]
    if is_complete:
        cuts.append(len(token_ids))
    segments = [(frame(start), frame(end - 1), range(start, end)) for start, end in itertools.pairwise([0, *cuts])]
    return segments, num_frames if is_complete else segments[-1][1]


class Transcription:
    """`next_window` runs on a pool's thread. `add` takes that window's outputs on the loop's, which never overlaps."""

    def __init__(self, request: EngineRequest, model: ModelInfo) -> None:
        assert request.recording is not None
        assert model.encoder is not None
        assert model.encoder.transcription is not None
        self.request = request
        self._model = model
        self._info = model.encoder.transcription
        self._window_frames = _FRAMES_PER_TIMESTAMP * model.encoder.max_length
        self._recording = request.recording
        self._opening = request.recording.opening
        self._spectrogram: Spectrogram | None = None
        self._has_timestamps = False
        self._seek = 0
        self._window = _Window(0)
        self._num_input_tokens = 0
        self._first_summary: RequestSummary | None = None
        self._has_output = False
        # Another replica has sent these tokens before it was lost.
        self._num_to_skip = len(request.resumed_token_ids[0] or ()) if request.resumed_token_ids else 0

    @property
    def has_begun(self) -> bool:
        return self._spectrogram is not None

    @property
    def _no_speech_id(self) -> int | None:
        """It is None unless the request gets segments and log-probs."""
        rules = self._info.timestamps
        is_wanted = self._has_timestamps and self.request.logprobs.num_logprobs is not None
        return rules.no_timestamps_id - 1 if rules and is_wanted else None

    def next_window(self, tower: "WhisperTower") -> EngineRequest:
        if self._spectrogram is None:
            self._spectrogram = tower.read(self._recording.content, self.request.tenant)
            self._has_timestamps = self._needs_timestamps(self._spectrogram)
        frames = self._spectrogram.frames[self._seek : self._seek + self._window_frames]
        features = np.pad(frames, ((0, self._window_frames - len(frames)), (0, 0)))

        rules = self._info.timestamps
        opening = self._opening
        if rules is not None and not self._has_timestamps:
            opening += ((rules.no_timestamps_id,),)
        fixed = [token_id for (token_id,) in itertools.takewhile(lambda choices: len(choices) == 1, opening)]
        logprobs = self.request.logprobs
        if self._no_speech_id is not None:
            # The model tells of silence in the place of the language, so that position needs log-probs too.
            fixed = []
            logprobs = replace(logprobs, token_ids=(self._no_speech_id,))
        prompt = self.request.prompt_token_ids + fixed
        opening = opening[len(fixed) :]
        self._window = _Window(len(opening))

        params = self.request.logits_params or LogitsParams()
        constraints = replace(
            params.constraints or GenerationConstraints(),
            opening=opening,
            length_offset=-len(opening),
            timestamps=rules if self._has_timestamps else None,
        )
        room = self._model.max_new_tokens(len(prompt), self.request.num_sequences)
        beams = self.request.beam_search
        return replace(
            self.request,
            prompt_token_ids=prompt,
            stopping=replace(
                self.request.stopping, max_tokens=min(self.request.stopping.max_tokens + len(opening), room)
            ),
            logprobs=logprobs,
            logits_params=replace(params, constraints=constraints),
            beam_search=replace(beams, report_every_step=False) if beams else None,
            encoder_input=EncoderInput([], features),
            resumed_token_ids=(),
        )

    def _needs_timestamps(self, spectrogram: "Spectrogram") -> bool:
        asked = self._recording.returns_timestamps
        is_long = spectrogram.num_frames > self._window_frames
        if not (asked or is_long):
            return False
        if self._info.timestamps is None:
            raise RequestError("audio needs timestamps, but the generation config has no no_timestamps_token_id")
        if self._info.conditions_on_earlier_windows:
            raise RequestError("audio needs timestamps, which cannot go with the checkpoint's condition_on_prev_tokens")
        return True

    def add(self, output: EngineOutput) -> tuple[list[EngineOutput], bool]:
        """Returns what the client gets of a window's output, and whether the next window is due."""
        window = self._window
        self._first_summary = self._first_summary or output.first_summary
        if output.index == 0:  # The first beam is the best.
            window.token_ids += output.token_ids
            window.scores += output.scores or ()
            window.finish = output.finish
            self._note_language()
        if output.summary is None:
            is_held = self._has_timestamps or self.request.beam_search is not None or window.finish is not None
            return ([] if is_held else self._outputs(self._take_text(), [])), False

        finish = window.finish or output.finish
        assert finish is not None
        self._num_input_tokens += output.summary.num_input_tokens or 0
        is_whole = finish.reason in ("stop", "length")
        indices: list[int] = []
        segments: list[tuple[float, float, int]] = []
        if not self._has_timestamps:
            indices = self._take_text()
        elif is_whole and self._spectrogram is not None:
            indices, segments = self._take_segments(self._spectrogram)
            if self._seek < self._spectrogram.num_frames:
                outputs = self._outputs(indices, segments)
                self._window = _Window(0)
                return outputs, True
        summary = replace(output.summary, num_input_tokens=self._num_input_tokens)
        return self._outputs(indices, segments, Finish(finish.reason) if is_whole else finish, summary), False

    def _note_language(self) -> None:
        """The language that the first window has detected holds for all."""
        if self._opening and len(self._opening[0]) > 1 and self._window.token_ids:
            self._opening = ((self._window.token_ids[0],), *self._opening[1:])

    def _is_text(self, token_id: int) -> bool:
        rules = self._info.timestamps
        return token_id not in self.request.stopping.token_ids and (rules is None or token_id < rules.no_timestamps_id)

    def _take_text(self) -> list[int]:
        """Returns the indices of the window's new tokens of text."""
        window = self._window
        new = range(max(window.num_passed_on, window.num_opening_tokens), len(window.token_ids))
        window.num_passed_on = len(window.token_ids)
        return [index for index in new if self._is_text(window.token_ids[index])]

    def _take_segments(self, spectrogram: "Spectrogram") -> tuple[list[int], list[tuple[float, float, int]]]:
        """Returns the indices of the text in the window's whole segments, and those segments. It moves on past them."""
        assert self._info.timestamps is not None
        window = self._window
        first = window.num_opening_tokens
        token_ids = [one for one in window.token_ids[first:] if one not in self.request.stopping.token_ids]
        num_frames = min(spectrogram.num_frames - self._seek, self._window_frames)
        found, num_done = split_segments(token_ids, self._info.timestamps.no_timestamps_id + 1, num_frames)
        indices = []
        segments = []
        for start, end, members in found:
            if text := [first + index for index in members if self._is_text(token_ids[index])]:
                start_time, end_time = (round((self._seek + at) * spectrogram.frame_seconds, 3) for at in (start, end))
                segments.append((start_time, end_time, len(text)))
                indices += text
        self._seek += max(num_done, 1)
        return indices, segments

    def _outputs(
        self,
        indices: list[int],
        segments: list[tuple[float, float, int]],
        finish: Finish | None = None,
        summary: RequestSummary | None = None,
    ) -> list[EngineOutput]:
        num_skipped = min(self._num_to_skip, len(indices))
        while segments and num_skipped and sum(size for *_, size in segments) > len(indices) - num_skipped:
            segments = segments[1:]
        self._num_to_skip -= num_skipped
        indices = indices[num_skipped:]
        if not (indices or finish):
            return []
        window = self._window
        output = EngineOutput(self.request.id, 0, [window.token_ids[index] for index in indices], finish, summary)
        if window.scores:
            output.scores = [window.scores[index] for index in indices]
        if self._spectrogram is not None:
            entries = entries_of(window.scores[0]) if window.scores else ()
            silence = next((math.exp(logprob) for one, logprob, _ in entries if one == self._no_speech_id), None)
            output.transcript = TranscriptUpdate(self._spectrogram.seconds, self._language(), segments, silence)
        if not self._has_output:
            self._has_output = True
            output.first_summary = self._first_summary
        return [output]

    def _language(self) -> str | None:
        if not self._info.language_ids:
            return "en"
        known = self._opening[0] if self._opening else ()
        return next((code for code, token_id in self._info.language_ids.items() if (token_id,) == known), None)
