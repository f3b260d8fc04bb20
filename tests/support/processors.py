"""Logits processors for tests to register."""

REGISTERED = ",".join(f"{name}=support.processors:{name}" for name in ("count_up", "only_even", "broken"))


def count_up(token_ids, logits):
    logits[token_ids[-1] + 1] += 1000


def only_even(histories, rows):
    only_even.largest_call = max(only_even.largest_call, len(rows))
    for row in rows:
        row[1::2] = -float("inf")


only_even.batched, only_even.largest_call = True, 0


def broken(token_ids, logits):
    raise KeyError("no such thing")
