"""Unpacks the log-probs that the kernels have recorded. The engine passes them on unread, to keep its steps short."""

from dataclasses import replace

from headrace.api.result import Candidate, Candidates, TokenScores
from headrace.protocol.output import EngineOutput, ScoreArrays
from headrace.protocol.request import LogprobsParams
from headrace_kernels.scoring import entries_of, header_of

_NO_ARRAYS = ScoreArrays(None, None)


def unpack_token_scores(output: EngineOutput, wanted: LogprobsParams) -> list[TokenScores]:
    records = output.scores or []
    arrays = output.score_arrays or [_NO_ARRAYS] * len(records)
    is_truncated = wanted.mode == "normalized"
    scores = [_unpack(record, own, wanted, is_truncated) for record, own in zip(records, arrays, strict=True)]
    return scores if output.transcript is None else [_likeliest_only(one, wanted.num_logprobs or 0) for one in scores]


def _likeliest_only(scores: TokenScores, count: int) -> TokenScores:
    """Leaves out the token for no speech, which the engine has scored for its own use."""
    kept = [row[:3] for row in scores.others.rows() if row[2] <= count]
    return replace(scores, others=Candidates(*zip(*kept, strict=True)))


def unpack_prompt_scores(output: EngineOutput, wanted: LogprobsParams) -> list[TokenScores]:
    return [_unpack(record, _NO_ARRAYS, wanted, is_truncated=False) for record in output.prompt_scores or ()]


def _unpack(record: bytes, arrays: ScoreArrays, wanted: LogprobsParams, is_truncated: bool) -> TokenScores:
    header = header_of(record)
    entries = entries_of(record)
    # A token may be among the likeliest, named and chosen at once. Its first entry counts.
    by_id: dict[int, tuple[int, float, int]] = {}
    for entry in entries:
        by_id.setdefault(entry[0], entry)
    chosen = by_id.pop(entries[-1][0])
    return TokenScores(
        Candidate(*chosen),
        Candidates(*zip(*by_id.values(), strict=True)),
        header.entropy if wanted.entropy else None,
        header.num_nans if wanted.num_nans else None,
        arrays.logits,
        arrays.hidden_state,
        header.log_kept if is_truncated else None,
    )
