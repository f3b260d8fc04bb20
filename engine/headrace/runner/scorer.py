"""Has the kernels compute log-probs, and copies only their records to the host."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from headrace.runner.row_copier import RowCopier
from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.interface import Kernels
from headrace_kernels.scoring import TASK_FIELDS, ScoreQuery
from headrace_kernels.tables import Tables

_RECORD_WORDS = 2**18
"""The room for the records of one launch. A step that needs more takes several launches."""

Queries = Mapping[ScoreQuery, list[int]]
Records = dict[ScoreQuery, dict[int, bytes]]


class Scorer:
    def __init__(self, kernels: Kernels, batch: Batch, logits: torch.Tensor) -> None:
        self._logits = logits
        self._saved_logits = kernels.buffer(len(logits), logits.shape[1], torch.float32)
        self._row_copier = RowCopier(batch, kernels.has_own_threads)
        self._max_tasks = len(logits)
        self._tables = Tables(batch.device, {"tasks": (self._max_tasks, len(TASK_FIELDS)), "records": (_RECORD_WORDS,)})
        call = ops.Score(logits, self._saved_logits, self._tables["tasks"], self._tables["records"])
        self._program = kernels.build([call], batch)

    def save_logits(self, queries: Queries) -> None:
        """Keeps a copy of the rows that must be scored as the model gave them. Call it before any edit."""
        outputs = [output for query, own_outputs in queries.items() if query.reads_saved for output in own_outputs]
        if outputs:
            self._row_copier.copy(self._logits, self._saved_logits, outputs)

    def score(self, queries: Queries) -> Callable[[], Records]:
        """Starts to score, after the sampler. The returned function may be called once the step has ended."""
        vocab_size = self._logits.shape[1]
        parts: list[tuple[ScoreQuery, list[int], int, slice]] = []
        """Each has a query, some of its outputs, the index of their launch, and the words that their records take."""
        launches: list[np.ndarray] = []
        num_tasks = 0
        num_words = 0
        for asked, outputs in queries.items():
            query = asked._replace(num_top=min(asked.num_top, vocab_size), num_chosen=min(asked.num_chosen, vocab_size))
            while outputs:
                first_word = num_words + len(query.token_ids)
                room = min(self._max_tasks - num_tasks, (_RECORD_WORDS - first_word) // query.record_words)
                if room <= 0:
                    launches.append(self._launch(num_tasks, num_words))
                    num_tasks = 0
                    num_words = 0
                    continue
                taken = outputs[:room]
                outputs = outputs[room:]
                self._write_tasks(query, taken, num_tasks, num_words)
                num_tasks += len(taken)
                num_words = first_word + len(taken) * query.record_words
                parts.append((asked, taken, len(launches), slice(first_word, num_words)))
        if num_tasks:
            launches.append(self._launch(num_tasks, num_words))

        def collect() -> Records:
            records: Records = {query: {} for query in queries}
            for query, outputs, launch, span in parts:
                words = launches[launch][span]
                one_record = np.dtype((np.void, words.nbytes // len(outputs)))
                records[query].update(zip(outputs, words.view(one_record).tolist(), strict=True))
            return records

        return collect

    def _write_tasks(self, query: ScoreQuery, outputs: list[int], first_task: int, first_word: int) -> None:
        """The ids that the query names come first, and the records follow."""
        num_named = len(query.token_ids)
        tasks = np.empty((len(outputs), len(TASK_FIELDS)), np.int32)
        tasks[:, 0] = outputs
        tasks[:, 1] = first_word + num_named + query.record_words * np.arange(len(outputs))
        tasks[:, 2:] = (first_word, num_named, *query[:-1])
        self._tables.write("tasks", first_task * len(TASK_FIELDS), tasks)
        if num_named:
            self._tables.write("records", first_word, query.token_ids)

    def _launch(self, num_tasks: int, num_words: int) -> np.ndarray:
        self._tables.flush()
        self._program.run(StepShape(num_tasks, num_tasks, num_tasks))
        return self._tables.read("records", 0, num_words)
