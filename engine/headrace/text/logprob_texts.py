"""Detokenizes log-probs: gives each of their tokens its bytes and its text."""

import codecs
from collections.abc import Iterable
from dataclasses import replace

from headrace.api.result import Candidate, Candidates, TokenScores
from headrace.text.vocabulary import Vocabulary


class LogprobsDetokenizer:
    """Follows one sequence. A character goes to the token that completes it, so the tokens' texts join to the text."""

    def __init__(self, vocabulary: Vocabulary, starts_text: bool = False, earlier: Iterable[int] = ()) -> None:
        """The `earlier` tokens precede the first scored one, and may have begun a character."""
        self._vocabulary = vocabulary
        self._starts_text = starts_text
        self._unfinished = b""
        for token_id in earlier:
            _, self._unfinished = self._decode(vocabulary.token_bytes(token_id, False), final=False)

    def describe(self, positions: list[TokenScores], final: bool = False) -> list[TokenScores]:
        """Adds bytes and texts to the next positions. If they are `final`, an unfinished character is replaced.

        The sequence's text replaces it likewise.
        """
        described = []
        for index, position in enumerate(positions, 1):
            others = self._describe_others(position.others)
            chosen, self._unfinished = self._describe(position.chosen, final and index == len(positions))
            self._starts_text = self._starts_text and chosen.token_id in self._vocabulary.special_ids
            described.append(replace(position, chosen=chosen, others=others))
        return described

    def _describe_others(self, others: Candidates) -> Candidates:
        token_bytes = tuple(self._vocabulary.token_bytes(token_id, self._starts_text) for token_id in others.token_ids)
        texts = tuple(self._decode(data, final=False)[0] for data in token_bytes)
        return replace(others, texts=texts, token_bytes=token_bytes)

    def _describe(self, candidate: Candidate, final: bool) -> tuple[Candidate, bytes]:
        data = self._vocabulary.token_bytes(candidate.token_id, self._starts_text)
        text, unfinished = self._decode(data, final)
        return Candidate(candidate.token_id, candidate.logprob, candidate.rank, text, data), unfinished

    def _decode(self, data: bytes, final: bool) -> tuple[str, bytes]:
        data = self._unfinished + data
        text, num_decoded = codecs.utf_8_decode(data, "replace", final)
        return text, data[num_decoded:]
