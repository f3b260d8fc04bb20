"""Has the kernels compute log-probs, and copies only their records to the host."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from headrace.runner.row_copier import RowCopier
from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.interface import Kernels
from headrace_kernels.scoring import NO_OUTPUT, TASK_FIELDS, ScoreQuery
from headrace_kernels.tables import Tables

_RECORD_WORDS = 2**18
"""The room for the records of one launch. A step that needs more takes several launches."""

Queries = Mapping[ScoreQuery, list[int]]
Records = dict[ScoreQuery, dict[int, bytes]]


class _Part(NamedTuple):
    """The outputs of one query within one launch. Its words are the ids that the query names, and then the records."""

    asked: ScoreQuery
    query: ScoreQuery
    """The query that the kernels get: the request's own, cut to as many tokens as the vocabulary has."""
    outputs: list[int]
    first_task: int
    first_word: int

    @property
    def end_task(self) -> int:
        return self.first_task + len(self.outputs)

    @property
    def first_record(self) -> int:
        return self.first_word + len(self.query.token_ids)

    @property
    def end_word(self) -> int:
        return self.first_record + len(self.outputs) * self.query.record_words


class Scorer:
    def __init__(self, kernels: Kernels, batch: Batch, logits: torch.Tensor) -> None:
        self._logits = logits
        self._saved_logits = kernels.buffer(len(logits), logits.shape[1], torch.float32)
        self._row_copier = RowCopier(batch, kernels.has_own_threads)
        self._max_tasks = len(logits)
        self._tables = Tables(batch.device, {"tasks": (self._max_tasks, len(TASK_FIELDS)), "records": (_RECORD_WORDS,)})
        call = ops.Score(logits, self._saved_logits, self._tables["tasks"], self._tables["records"])
        self._program = kernels.build([call], batch)
        self._is_padded = kernels.replays_shapes
        """Whether every launch covers all rows of tasks, so that one graph serves."""
        self._listed: list[_Part] = []
        """The parts whose tasks the device has. In a steady batch, the next step has the same."""

    def warm_up(self) -> None:
        self._idle_tasks_from(0)
        self._tables.flush()
        self._program.capture(self._shape(0))

    def save_logits(self, queries: Queries) -> None:
        """Keeps a copy of the rows that must be scored as the model gave them. Call it before any edit."""
        outputs = [output for query, own_outputs in queries.items() if query.reads_saved for output in own_outputs]
        if outputs:
            self._row_copier.copy(self._logits, self._saved_logits, outputs)

    def score(self, queries: Queries) -> Callable[[], Records]:
        """Starts to score, after the sampler. The returned function may be called once the step has ended."""
        started = [(parts, self._launch(parts)) for parts in self._split_into_launches(queries)]

        def collect() -> Records:
            records: Records = {query: {} for query in queries}
            for parts, words in started:
                for part in parts:
                    own_words = words[part.first_record : part.end_word]
                    one_record = np.dtype((np.void, own_words.nbytes // len(part.outputs)))
                    records[part.asked].update(zip(part.outputs, own_words.view(one_record).tolist(), strict=True))
            return records

        return collect

    def _split_into_launches(self, queries: Queries) -> list[list[_Part]]:
        vocab_size = self._logits.shape[1]
        launches: list[list[_Part]] = [[]]
        for asked, outputs in queries.items():
            query = asked
            if max(asked.num_top, asked.num_chosen) > vocab_size:
                query = asked._replace(
                    num_top=min(asked.num_top, vocab_size), num_chosen=min(asked.num_chosen, vocab_size)
                )
            while outputs:
                parts = launches[-1]
                first_task, first_word = (parts[-1].end_task, parts[-1].end_word) if parts else (0, 0)
                free_words = _RECORD_WORDS - first_word - len(query.token_ids)
                room = min(self._max_tasks - first_task, free_words // query.record_words)
                if room > 0:
                    parts.append(_Part(asked, query, outputs[:room], first_task, first_word))
                    outputs = outputs[room:]
                else:
                    launches.append([])
        return [parts for parts in launches if parts]

    def _launch(self, parts: list[_Part]) -> np.ndarray:
        num_tasks = parts[-1].end_task
        if parts != self._listed:
            self._idle_tasks_from(num_tasks)
            for part in parts:
                self._write_tasks(part)
            self._tables.flush()
            self._listed = parts
        self._program.run(self._shape(num_tasks))
        return self._tables.read("records", 0, parts[-1].end_word)

    def _shape(self, num_tasks: int) -> StepShape:
        size = self._max_tasks if self._is_padded else num_tasks
        return StepShape(size, size, size)

    def _idle_tasks_from(self, first_task: int) -> None:
        if self._is_padded:
            idle_tasks = np.full((self._max_tasks - first_task, len(TASK_FIELDS)), NO_OUTPUT)
            self._tables.write("tasks", first_task * len(TASK_FIELDS), idle_tasks)

    def _write_tasks(self, part: _Part) -> None:
        query = part.query
        tasks = np.empty((len(part.outputs), len(TASK_FIELDS)), np.int32)
        tasks[:, 0] = part.outputs
        tasks[:, 1] = np.arange(part.first_record, part.end_word, query.record_words)
        tasks[:, 2:] = (part.first_word, len(query.token_ids), *query[:-1])
        self._tables.write("tasks", part.first_task * len(TASK_FIELDS), tasks)
        if query.token_ids:
            self._tables.write("records", part.first_word, query.token_ids)
