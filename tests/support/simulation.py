"""An engine without a model, on a runner that checks all that it is told."""

import itertools
import json
import zlib
from collections import Counter, defaultdict, deque
from concurrent.futures import Future

import numpy as np

from headrace.adapters.adapter import Adapter
from headrace.adapters.slots import SlotCache
from headrace.engine.core import EngineCore
from headrace.engine.stats_recorder import StatsRecorder
from headrace.kv.cross_attention import CrossAttentionPool
from headrace.kv.manager import NULL_BLOCK, KvCacheManager
from headrace.kv.storage.entries import EntryFormat
from headrace.kv.storage.tier import StorageTier
from headrace.kv.tiers import HostTier, KvTiers
from headrace.protocol.kv_layout import KvLayout
from headrace.protocol.model_info import LookaheadConfig, ModelInfo
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestAttachments
from headrace.scheduling.step import PLAIN_SAMPLING, StepOutput
from headrace.speculation.drafting import Drafting
from headrace.speculation.lookahead import LookaheadProposer
from headrace_kernels import BLOCK_TOKENS, scoring

VOCABULARY, STOP = 5, 4
STEP_SECONDS = 0.001
_PAGE_BYTES = 2048
_LENGTH_LIMIT = 100


def next_token(history, index):
    return zlib.crc32(bytes([index, *history])) % VOCABULARY


def logits_after(history):
    return np.random.default_rng(zlib.crc32(bytes(history))).standard_normal(VOCABULARY, np.float32)


class WrongStep(BaseException):
    pass


class CheckingRunner:
    """A KV slot holds its group, its request's salt, adapter and source, and the tokens up to its position.

    So a wrong or stale block is seen at once. A row is known by its seed, under which `jobs` may hold its job.
    """

    def __init__(self, layout, budget, most_outputs):
        self.layout, self.budget, self.most_outputs = layout, budget, most_outputs
        self.histories, self.indices, self.tables = defaultdict(dict), {}, {}
        self.blocks = defaultdict(lambda: [None] * layout.block_tokens)
        self.states = {}
        """By row, the context and the tokens that its recurrent state has taken in."""
        self.num_computed = 0
        self.jobs = {}
        self.seeds = {}
        self.links = {}
        self.source_blocks = {}
        self.adapter_slots = {}
        self.adapter_copies = []
        self.now = 0.0
        self.token_seconds = {}
        """By seed, how far each token moves the clock."""
        self.faults = {}
        """By the number of a launch, the error to raise and whether it comes only on the wait."""
        self.poisoned_seed = None
        self.failed_seeds = set()
        self.seeds_in_flight = deque()
        self.num_launches = 0

    def probe(self):
        pass

    def load_adapter(self, slot, adapter):
        self.adapter_slots[slot] = None
        self.adapter_copies.append((slot, adapter, copy := Future()))
        return copy

    def finish_adapter_copies(self):
        for slot, adapter, copy in self.adapter_copies:
            self.adapter_slots[slot] = adapter.digest.decode()
            copy.set_result(None)
        self.adapter_copies.clear()

    def context(self, row, step):
        """What the row's KV depends on besides its tokens. The device must hold the job's own adapter and source."""
        request = self.jobs.get(self.seeds[row])
        if request is None:
            return None
        slot, _, source_blocks = self.links[row]
        adapter = self.adapter_slots[slot] if slot and step.has_adapters else None
        assert adapter == (request.lora and request.lora.name)
        source = request.encoder_input and request.encoder_input.token_ids
        if source:
            assert source == [token for block in source_blocks for token in self.source_blocks[block]]
        return f"{request.cache_salt} {adapter} {source and zlib.crc32(bytes(source))}"

    def encode(self, step):
        written = [block for _, (_, _, blocks) in step.encoder_inputs for block in blocks]
        assert len(set(written)) == len(written)
        for request, (_, _, blocks) in step.encoder_inputs:
            for index, block in enumerate(blocks):
                self.source_blocks[block] = request.encoder_input.token_ids[
                    index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS
                ]

    def spoil(self, step):
        """Nothing that a failed step wrote may be used."""
        self.failed_seeds.update(*self.seeds_in_flight)
        self.seeds_in_flight.clear()
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            for place in range(start, start + count):
                self.block(0, row, place)[place % self.layout.block_tokens] = "spoiled"
            self.states[row] = "spoiled"
        for _, (_, _, blocks) in step.encoder_inputs:
            self.source_blocks |= dict.fromkeys(blocks, ())

    def block(self, group, row, position):
        return self.blocks[self.tables[group, row, position // self.layout.block_tokens]]

    def move(self, step):
        for block, page in step.transfers.reads:
            page.data = np.frombuffer(json.dumps(self.blocks[block]).encode().ljust(_PAGE_BYTES), np.uint8)
        self.blocks |= {target: list(self.blocks[source]) for source, target in step.block_copies}
        self.blocks |= {block: json.loads(page.data.tobytes()) for block, page in step.transfers.writes}
        for copy in step.state_copies:
            if copy.kind == "fork":
                self.states |= dict(zip(copy.targets, [self.states.get(row) for row in copy.sources], strict=True))
            elif copy.kind == "save":
                for part, block in enumerate(copy.targets):
                    self.blocks[block] = [part, self.states[copy.sources[0]], *[None] * self.layout.block_tokens]
            else:
                state = self.blocks[copy.sources[0]][1]
                assert [self.blocks[block][:2] for block in copy.sources] == [
                    [part, state] for part in range(self.layout.snapshot_blocks)
                ]
                self.states[copy.targets[0]] = state

    def recur(self, step):
        """A state must have taken in exactly the tokens before the step's, and never takes in a draft."""
        for index, (row, start, count) in enumerate(zip(step.rows, step.starts, step.counts, strict=True)):
            end = start + count - step.draft_lengths.get(index, 0)
            state = [self.context(row, step), *(self.histories[row][place] for place in range(end))]
            assert not start or self.states[row] == state[: 1 + start]
            self.states[row] = state

    def attend(self, step):
        seen, tokens, size = {}, itertools.count(), self.layout.block_tokens
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            for place in range(start, start + count):
                tree_mask = step.tree_mask.get(next(tokens), 0) << 1
                path = [earlier for earlier in range(place + 1) if not tree_mask >> (place - earlier) & 1]
                seen[row, place] = path, [self.histories[row][earlier] for earlier in path]
        contexts = {row: self.context(row, step) for row in step.rows}
        for group, window in enumerate(self.layout.windows):
            for (row, place), (_, history) in seen.items():
                self.block(group, row, place)[place % size] = [group, contexts[row], *history]
            for (row, _), (path, history) in seen.items():
                first_recent = len(path) - window + self.layout.num_sink_tokens if window else 0
                for index, earlier in enumerate(path):
                    if index < self.layout.num_sink_tokens or index >= first_recent:
                        held = self.block(group, row, earlier)[earlier % size]
                        assert held == [group, contexts[row], *history[: index + 1]]
        return {where: history for where, (_, history) in seen.items()}

    def execute_model(self, step):
        """A failed check must end the test, whereas the engine would recover from an `AssertionError`."""
        try:
            self.step_output = self.run(step)
        except Exception as error:
            raise WrongStep from error
        seeds = [self.seeds[row] for row in step.rows]
        costs = (count * self.token_seconds.get(seed, 0) for seed, count in zip(seeds, step.counts, strict=True))
        self.now += STEP_SECONDS + sum(costs)
        self.num_launches += 1
        error, comes_late = self.faults.get(self.num_launches, (None, False))
        if error is None and self.poisoned_seed in seeds:
            error = ArithmeticError
            comes_late = self.num_launches % 2
        self.seeds_in_flight.append(seeds)

        def fail():
            self.spoil(step)
            raise error("a fault in the step")

        self.fail = error and fail
        if error and not comes_late:
            fail()

    def sample_tokens(self, sampling=PLAIN_SAMPLING):
        step_output = self.step_output(sampling)

        def wait():
            self.seeds_in_flight.popleft()
            return step_output

        return self.fail or wait

    def run(self, step):
        assert step.rows or step.transfers or step.state_copies
        assert sum(step.counts) <= self.budget
        assert all(0 < count <= self.layout.max_chunk_tokens for count in step.counts)
        assert sum(step.outputs) <= self.most_outputs
        assert len(set(step.rows)) == len(step.rows)
        self.num_computed += sum(step.counts)
        self.indices |= {settings.row: settings.sequence_index for settings in step.settings}
        self.seeds |= {settings.row: settings.sampling.seed for settings in step.settings}
        self.links |= dict(step.links)
        self.encode(step)
        for row, position, token_ids in step.token_writes:
            self.histories[row] |= dict(enumerate(token_ids, position))
        self.move(step)
        self.tables |= {(group, row, index): block for group, row, index, block in step.new_blocks}
        if self.layout.has_state:
            self.recur(step)
        seen, sampled, histories = self.attend(step), [], []
        following = {}
        work = zip(step.rows, step.starts, step.counts, step.outputs, step.samples, strict=True)
        for row, start, count, outputs, samples in work:
            end = start + count
            for place in range(end - outputs, end):
                following[len(sampled)] = self.histories[row].get(place + 1)
                histories.append(seen[row, place])
                sampled.append(next_token(histories[-1], self.indices[row]))
            if samples:
                self.histories[row][end] = sampled[-1]

        def score(query, output):
            logits = logits_after(histories[output])
            chosen = {
                scoring.CHOOSE_NOTHING: [],
                scoring.CHOOSE_SAMPLED: [sampled[output]],
                scoring.CHOOSE_PROMPT: [following[output]],
                scoring.CHOOSE_LIKELIEST: scoring.likeliest(logits, query.num_chosen),
            }[query.choice]
            return scoring.score_row(logits, 1.0, -np.inf, min(query.num_top, VOCABULARY), [*query.token_ids, *chosen])

        def step_output(sampling):
            scores = {query: {one: score(query, one) for one in wanted} for query, wanted in sampling.scores.items()}
            rows = (
                {one: logits_after(histories[one]) for one in wanted} for wanted in (sampling.raw, sampling.processed)
            )
            return StepOutput(sampled, scores, *rows)

        return step_output


class MemoryStore(dict):
    """Its threads' tasks run only when the test says so."""

    def __init__(self):
        super().__init__()
        self.tasks = deque()
        self.submit, self.put = self.tasks.append, self.__setitem__

    def has(self, keys):
        return [key in self for key in keys]

    def get(self, key, max_bytes):
        return super().get(key)

    def work(self):
        while self.tasks:
            self.tasks.popleft()()

    def open(self, write_policy="write_through", prefetch_policy="wait"):
        entries = EntryFormat(bytes(32), _PAGE_BYTES)
        return StorageTier(self, entries, write_policy, prefetch_policy, 3600, make_threads=lambda *_: self)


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
    slots=2,
    source_blocks=None,
    snapshot_blocks=None,
    **policy,
):
    layout = KvLayout(
        windows, sinks, chunk or budget, block_tokens, int(snapshot_blocks is not None), snapshot_blocks or 0
    )
    blocks *= len(windows)
    runner = CheckingRunner(layout, budget, rows + extra)
    sources = CrossAttentionPool(source_blocks) if source_blocks else None
    scheduler = Scheduler(
        KvCacheManager(KvTiers(blocks, host or HostTier(), storage), layout, reuse),
        rows,
        budget,
        Policy(**policy),
        extra,
        Drafting([LookaheadProposer(LookaheadConfig(2, 3, 2))] if room else [], room, VOCABULARY),
        Attachments(SlotCache(slots, runner.load_adapter), sources, 2 * BLOCK_TOKENS),
        clock=lambda: runner.now,
    )
    length = layout.max_sequence_length(blocks, _LENGTH_LIMIT)
    longest_prompt = length - 1 if scheduler.policy.chunking else min(length - 1, budget)
    model = ModelInfo(VOCABULARY, length, longest_prompt, max_batch_size=rows, num_blocks=blocks, kv_layout=layout)
    return EngineCore(model, scheduler, runner, StatsRecorder(scheduler, 999, 4, int), None, overlap)


def attached_to(request):
    """An adapter's digest is its name, and the one named "pinned" is."""
    name = request.lora and request.lora.name
    adapter = name and Adapter(name.encode(), None, None, pinned_as=name if name == "pinned" else None)
    return RequestAttachments(adapter, bytes(request.encoder_input.token_ids) if request.encoder_input else b"")


def audit(scheduler, sequences):
    tiers, pool = scheduler.kv.tiers, scheduler.kv.pool
    holders = Counter(block for sequence in sequences for table in sequence.blocks.block_tables for block in table)
    del holders[NULL_BLOCK]
    assert pool.ref_counts == [holders[block] for block in range(pool.capacity)]
    assert pool.num_refs == holders.total()
    assert sorted([*holders, *pool.cached, *pool.free_blocks]) == list(range(pool.capacity))
    assert pool.blocks_by_hash == {name: block for block, name in enumerate(pool.block_hashes) if name}
    assert all(pool.block_hashes[block] for block in pool.cached)
    for block, block_hash in pool.duplicate_hashes.items():
        assert pool.ref_counts[block]
        assert not pool.block_hashes[block]
        assert block_hash in pool.blocks_by_hash
    assert not any(pool.block_hashes[block] for block in pool.free_blocks)
    assert len(tiers.host_blocks) <= tiers.host.capacity
    assert tiers.retention.claims.keys() <= pool.blocks_by_hash.keys() | tiers.host_blocks.keys()
    rows = [sequence.row for sequence in sequences if sequence.row is not None]
    assert sorted(rows + scheduler.residency.rows.free) == list(range(scheduler.max_batch_size))
    assert not any(len(one.blocks) for request in scheduler.waiting for one in request.sequences)
    assert all(one.is_resident for one in sequences if one.row is not None)
    for request in scheduler.running.values():
        num_rows = sum(one.row is not None for one in request.sequences)
        assert num_rows >= scheduler.residency.rows.num_owned(request)
    with_adapters = [one for one in sequences if one.is_resident and one.request.attachments.adapter]
    assert scheduler.attachments.slots.num_refs == len(with_adapters)
