"""Applies a step's edits to its logits, between the forward pass and the sampler."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from headrace.base.errors import first_line
from headrace.runner.custom_processors import Processor
from headrace.scheduling.step import Ban, BanUnlessLikeliest, Bias, LogitsEdit, Mask, Process, Redirect
from headrace_kernels.batch import Batch

logger = logging.getLogger(__name__)


class LogitsEditor:
    def __init__(
        self, batch: Batch, logits: torch.Tensor, processors: Mapping[str, Processor], through_numpy: bool
    ) -> None:
        self._batch, self._logits, self._processors = batch, logits, processors
        self._on_host = logits.numpy() if through_numpy else None

    def apply(self, edits: Sequence[tuple[int, LogitsEdit]]) -> dict[int, str]:
        """Returns the errors of processors, by output. Those run first, so that none can undo a ban."""
        calls = [(output, edit) for output, edit in edits if isinstance(edit, Process)]
        errors = self._process(calls) if calls else {}
        bans: list[tuple[int, Sequence[int]]] = []
        for output, edit in edits:
            match edit:
                case Ban(token_ids):
                    bans.append((output, token_ids))
                case Bias(token_ids, values):
                    self._add(output, token_ids, values)
                case Mask(banned):
                    self._mask(output, banned)
                case BanUnlessLikeliest(token_id):
                    row = self._logits[output]
                    row[token_id].masked_fill_(row[token_id] < row.max(), -np.inf)
                case Redirect(sources, target):
                    row = self._logits[output]
                    row[target] = row[self._batch.upload(np.array([*sources, target]), np.int64)].max()
                    bans.append((output, sources))
        if bans:
            self._ban(bans)
        return errors

    def _add(self, output: int, token_ids: np.ndarray, values: np.ndarray) -> None:
        # A bias that names every id has them in order.
        is_whole_row = len(token_ids) == self._logits.shape[1]
        if is_whole_row and self._on_host is not None:
            self._on_host[output] += values
        elif is_whole_row:
            self._logits[output] += self._batch.upload(values, np.float32)
        elif self._on_host is not None:
            self._on_host[output, token_ids] += values
        else:
            self._logits[output].index_add_(0, self._batch.upload(token_ids), self._batch.upload(values, np.float32))

    def _mask(self, output: int, banned: np.ndarray) -> None:
        if self._on_host is not None:
            np.putmask(self._on_host[output], banned, -np.inf)
        else:
            self._logits[output].masked_fill_(self._batch.upload(banned, np.bool_), -np.inf)

    def _ban(self, bans: list[tuple[int, Sequence[int]]]) -> None:
        if self._on_host is not None:
            for output, banned in bans:
                own = np.asarray(banned, np.int64)
                self._on_host[output][own[own < self._logits.shape[1]]] = -np.inf
            return
        outputs, token_ids = zip(*bans, strict=True)
        places = np.stack([np.repeat(outputs, list(map(len, token_ids))), np.concatenate(token_ids)])
        places = places[:, places[1] < self._logits.shape[1]]  # a tokenizer may know more ids than its model
        self._logits[tuple(self._batch.upload(places, np.int64))] = self._batch.upload(-np.inf, np.float32)

    def _process(self, calls: list[tuple[int, Process]]) -> dict[int, str]:
        # A request's processors run in its own order. Those at the same turn with the same name share a call.
        turns: dict[int, int] = defaultdict(int)
        groups: dict[tuple[int, str, int], list[tuple[int, list[int]]]] = defaultdict(list)
        for output, call in calls:
            alone = -1 if self._processors[call.name].batched else output
            groups[turns[output], call.name, alone].append((output, call.token_ids))
            turns[output] += 1
        errors: dict[int, str] = {}
        for (_, name, _), members in sorted(groups.items()):
            outputs, histories = zip(*members, strict=True)
            try:
                self._processors[name](list(histories), [self._logits[output] for output in outputs])
            except Exception as error:  # the operator's code, on the client's tokens
                logger.exception("the logits processor %r failed", name)
                errors |= dict.fromkeys(outputs, f"the logits processor {name!r} failed: {first_line(error)}")
        return errors
