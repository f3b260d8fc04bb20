"""Stores entries in Valkey or Redis. The server keeps the total size, so the limit holds for all who share it."""

import os
import time
from collections.abc import Sequence
from typing import Any

import valkey

_PREFIX = "headrace:kv:"
_INDEX = "headrace:used"
"""A sorted set of the entries' keys, by the time of their last use."""
_SIZES = "headrace:sizes"
_TOTAL = "headrace:bytes"

_CLEAR_BATCH_SIZE = 1000

# This script stores an entry, and then removes the least recently used ones until the total is within the limit.
_PUT_SCRIPT = """
local index, sizes, total, key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
redis.call('SET', key, ARGV[1])
local used = redis.call('INCRBY', total, #ARGV[1] - (redis.call('HGET', sizes, key) or 0))
redis.call('HSET', sizes, key, #ARGV[1])
redis.call('ZADD', index, ARGV[2], key)
while used > tonumber(ARGV[3]) do
    local oldest = redis.call('ZPOPMIN', index)[1]
    if not oldest then
        redis.call('DEL', sizes, total)
        break
    end
    used = redis.call('DECRBY', total, redis.call('HGET', sizes, oldest) or 0)
    redis.call('HDEL', sizes, oldest)
    redis.call('UNLINK', oldest)
end
"""


class RemoteStore:
    def __init__(self, url: str, limit: int, timeout: float) -> None:
        """Connects only when it is used. Raises ValueError for a bad URL."""
        password = os.environ.get("HEADRACE_STORAGE_PASSWORD")
        self._client: Any = valkey.Valkey.from_url(
            url, socket_timeout=timeout, socket_connect_timeout=timeout, password=password
        )
        self._put = self._client.register_script(_PUT_SCRIPT)
        self._limit = limit

    def has(self, keys: Sequence[str]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.exists(_PREFIX + key)
        return [count > 0 for count in pipeline.execute()]

    def get(self, key: str, max_bytes: int) -> bytes | None:
        pipeline = self._client.pipeline(transaction=False)
        pipeline.getrange(_PREFIX + key, 0, max_bytes - 1)
        pipeline.zadd(_INDEX, {_PREFIX + key: time.time()}, xx=True)
        # A full or read-only server refuses only the second command, which does no harm.
        entry, _ = pipeline.execute(raise_on_error=False)
        if isinstance(entry, Exception):
            raise entry
        return entry or None

    def put(self, key: str, entry: bytes) -> None:
        self._put([_INDEX, _SIZES, _TOTAL, _PREFIX + key], [entry, time.time(), self._limit])

    def clear(self) -> None:
        while keys := self._client.zrange(_INDEX, 0, _CLEAR_BATCH_SIZE - 1):
            self._client.pipeline().unlink(*keys).zrem(_INDEX, *keys).execute()
        self._client.delete(_SIZES, _TOTAL)
