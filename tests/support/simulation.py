"""An engine without a model, on a runner that checks all that it is told."""

import itertools
import json
import zlib
from collections import Counter, defaultdict, deque

import numpy as np

from headrace.core.engine import Engine
from headrace.core.model_info import Lookahead, ModelInfo
from headrace.core.recorder import Recorder
from headrace.kv.layout import KvLayout
from headrace.kv.manager import PASSED, KvManager
from headrace.kv.tiers import HostTier, Tiers
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.step import Outcome
from headrace.speculation.drafting import Drafting
from headrace.speculation.lookahead import LookaheadProposer
from headrace.storage.entries import EntryFormat
from headrace.storage.storage import Storage

VOCABULARY, STOP = 5, 4
_PAGE_BYTES = 2048
_LENGTH_LIMIT = 100


def next_token(history, index):
    return zlib.crc32(bytes([index, *history])) % VOCABULARY


def logits_after(history):
    return np.random.default_rng(zlib.crc32(bytes(history))).standard_normal(VOCABULARY, np.float32)


class CheckingRunner:
    """A KV slot holds its group and the tokens up to its position, so a wrong or stale block is seen at once."""

    def __init__(self, layout, budget, most_outputs):
        self.layout, self.budget, self.most_outputs = layout, budget, most_outputs
        self.histories, self.indices, self.tables = defaultdict(dict), {}, {}
        self.blocks = defaultdict(lambda: [None] * layout.block_tokens)
        self.num_computed = 0

    def block(self, group, row, position):
        return self.blocks[self.tables[group, row, position // self.layout.block_tokens]]

    def move(self, step):
        for block, page in step.transfers.reads:
            page.data = np.frombuffer(json.dumps(self.blocks[block]).encode().ljust(_PAGE_BYTES), np.uint8)
        self.blocks |= {target: list(self.blocks[source]) for source, target in step.block_copies}
        self.blocks |= {block: json.loads(page.data.tobytes()) for block, page in step.transfers.writes}

    def attend(self, step):
        seen, tokens, size = {}, itertools.count(), self.layout.block_tokens
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            for place in range(start, start + count):
                skips = step.skips.get(next(tokens), 0) << 1
                path = [earlier for earlier in range(place + 1) if not skips >> (place - earlier) & 1]
                seen[row, place] = path, [self.histories[row][earlier] for earlier in path]
        for group, window in enumerate(self.layout.windows):
            for (row, place), (_, history) in seen.items():
                self.block(group, row, place)[place % size] = [group, *history]
            for (row, _), (path, history) in seen.items():
                first_recent = len(path) - window + self.layout.sinks if window else 0
                for index, earlier in enumerate(path):
                    if index < self.layout.sinks or index >= first_recent:
                        assert self.block(group, row, earlier)[earlier % size] == [group, *history[: index + 1]]
        return {where: history for where, (_, history) in seen.items()}

    def launch(self, step):
        assert step.rows or step.transfers
        assert sum(step.counts) <= self.budget
        assert all(0 < count <= self.layout.chunk for count in step.counts)
        assert sum(step.outputs) <= self.most_outputs
        assert len(set(step.rows)) == len(step.rows)
        self.num_computed += sum(step.counts)
        self.indices |= {settings.row: settings.sequence_index for settings in step.settings}
        for row, position, token_ids in step.token_writes:
            self.histories[row] |= dict(enumerate(token_ids, position))
        self.move(step)
        self.tables |= {(group, row, index): block for group, row, index, block in step.new_blocks}
        seen, sampled, logits = self.attend(step), [], []
        work = zip(step.rows, step.starts, step.counts, step.outputs, step.samples, strict=True)
        for row, start, count, outputs, samples in work:
            end = start + count
            for history in (seen[row, place] for place in range(end - outputs, end)):
                sampled.append(next_token(history, self.indices[row]))
                logits.append(logits_after(history) if step.raw else None)
            if samples:
                self.histories[row][end] = sampled[-1]
        return lambda: Outcome(
            sampled, *({one: logits[one] for one in wanted} for wanted in (step.raw, step.processed))
        )


class MemoryStore(dict):
    """Its threads' tasks run only when the test says so."""

    def __init__(self):
        super().__init__()
        self.tasks = deque()
        self.submit, self.put = self.tasks.append, self.__setitem__

    def has(self, keys):
        return [key in self for key in keys]

    def get(self, key, most_bytes):
        return super().get(key)

    def work(self):
        while self.tasks:
            self.tasks.popleft()()

    def open(self, write_policy="write_through", prefetch_policy="wait"):
        entries = EntryFormat(bytes(32), _PAGE_BYTES)
        return Storage(self, entries, write_policy, prefetch_policy, 3600, make_workers=lambda *_: self)


def make_engine(
    blocks=64,
    block_tokens=4,
    rows=8,
    budget=64,
    reuse=True,
    overlap=False,
    extra=4,
    room=0,
    windows=(None,),
    sinks=0,
    chunk=None,
    host=None,
    storage=None,
    **policy,
):
    layout = KvLayout(windows, sinks, chunk or budget, block_tokens)
    blocks *= len(windows)
    scheduler = Scheduler(
        KvManager(Tiers(blocks, host or HostTier(), storage), layout, reuse),
        rows,
        budget,
        Policy(**policy),
        extra,
        Drafting(LookaheadProposer(Lookahead(2, 3, 2)), 8, room),
    )
    length = layout.longest(blocks, _LENGTH_LIMIT)
    longest_prompt = length - 1 if scheduler.policy.chunking else min(length - 1, budget)
    model = ModelInfo(VOCABULARY, length, longest_prompt, max_batch_size=rows, num_blocks=blocks, layout=layout)
    runner = CheckingRunner(layout, budget, rows + extra)
    return Engine(model, scheduler, runner, Recorder(scheduler, 999, 4, int), None, overlap)


def audit(scheduler, sequences):
    tiers, pool = scheduler.kv.tiers, scheduler.kv.pool
    holders = Counter(block for sequence in sequences for table in sequence.blocks.tables for block in table)
    del holders[PASSED]
    assert pool.holders == [holders[block] for block in range(pool.capacity)]
    assert pool.num_holds == holders.total()
    assert sorted([*holders, *pool.cached, *pool.blank]) == list(range(pool.capacity))
    assert pool.by_name == {name: block for block, name in enumerate(pool.names) if name}
    assert all(pool.names[block] for block in pool.cached)
    assert not any(pool.names[block] for block in pool.blank)
    assert len(tiers.pages) <= tiers.host.capacity
    assert tiers.retention.claims.keys() <= pool.by_name.keys() | tiers.pages.keys()
    rows = [sequence.row for sequence in sequences if sequence.row is not None]
    assert sorted(rows + scheduler.residency.free_rows) == list(range(scheduler.max_batch_size))
    assert not any(len(one.blocks) for request in scheduler.waiting for one in request.sequences)
