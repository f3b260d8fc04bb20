"""All the guides of one sequence."""

from collections.abc import Iterator

from headrace.core.model_info import ModelInfo
from headrace.core.protocol import Guidance, Job
from headrace.guides import simple
from headrace.guides.grammar import GrammarCompiler, GrammarGuide
from headrace.guides.reasoning import ReasoningGuide
from headrace.guides.scripted import Scripted
from headrace.guides.words import BadWords
from headrace.scheduling.step import Ban, Edit
from headrace.text.pieces import Pieces


class GuideMaker:
    def __init__(self, model: ModelInfo, pieces: Pieces | None) -> None:
        self.model, self.pieces = model, pieces
        self.grammars = GrammarCompiler(model)

    def is_slow(self, job: Job) -> bool:
        """Whether `make` should run beside the step loop."""
        return job.guidance is not None and bool(job.guidance.grammar or job.guidance.bad_strings)

    def make(self, job: Job) -> list["Guides"]:
        """For each sequence. May raise `RequestError`."""
        wanted, shared = job.guidance, list[simple.Guide]()
        if wanted is None:
            return [Guides(job, [], None)] * job.num_sequences
        if wanted.bias:
            shared.append(simple.bias(wanted.bias))
        if wanted.allowed_ids:
            shared.append(simple.allow_only(wanted.allowed_ids, self.model.vocab_size))
        if wanted.bad_sequences:
            shared.append(simple.BadSequences(wanted.bad_sequences))
        if wanted.bad_strings and self.pieces:
            shared.append(BadWords(job, wanted.bad_strings, self.pieces))
        if wanted.no_repeat_ngram_size:
            shared.append(simple.NoRepeats(wanted.no_repeat_ngram_size))
        if wanted.processors:
            shared.append(simple.Processors(wanted.processors))
        script = Scripted(job, wanted.script, self.model) if wanted.script else None
        return [Guides(job, shared, self._reply_guide(job, wanted), script) for _ in range(job.num_sequences)]

    def _reply_guide(self, job: Job, wanted: Guidance) -> GrammarGuide | ReasoningGuide | None:
        if job.rendering.reasoning and self.pieces and (wanted.grammar or wanted.thinking_budget is not None):
            return ReasoningGuide(job, self.pieces, self.grammars)
        return GrammarGuide(job, wanted.grammar, self.grammars) if wanted.grammar else None


class Guides:
    def __init__(
        self,
        job: Job,
        shared: list[simple.Guide],
        grammar: GrammarGuide | ReasoningGuide | None,
        script: Scripted | None = None,
    ) -> None:
        self._stopping, self._grammar = job.stopping, grammar
        self.script = script
        self._all = shared if grammar is None else [*shared, grammar]

    def edits(self, token_ids: list[int], num_generated: int) -> Iterator[Edit]:
        """With overlap, `token_ids` lacks the last token, unless a guide reads it. May raise `RequestError`."""
        if self.script is not None:
            yield from self.script.edits(token_ids, num_generated)
            if self.script.is_forced(num_generated):
                return
        if num_generated < self._stopping.min_tokens and self._stopping.token_ids:
            yield Ban(list(self._stopping.token_ids))
        for guide in self._all:
            yield from guide.edits(token_ids)

    def owes_answer(self, token_ids: list[int]) -> bool:
        """If so, a stop token ends only the reasoning."""
        return isinstance(self._grammar, ReasoningGuide) and self._grammar.owes_answer(token_ids)

    def is_complete(self, token_ids: list[int]) -> bool:
        return self._grammar is not None and self._grammar.is_complete(token_ids)
