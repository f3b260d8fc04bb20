"""Opens the store that a configuration names."""

import os
from pathlib import Path

from headrace.api.layer_configs import StorageConfig
from headrace.base.errors import StartupError, first_line
from headrace.kv.storage.directory import DirectoryStore
from headrace.kv.storage.tier import Store


def is_url(storage: str) -> bool:
    return "://" in storage


def open_store(config: StorageConfig) -> Store | None:
    """A server that is down is no error, since it may come back. No message has the URL, which may hold a password."""
    if config.storage is None:
        return None
    if is_url(config.storage):
        from headrace.kv.storage.remote import RemoteStore

        try:
            return RemoteStore(config.storage, config.storage_bytes, config.storage_timeout)
        except ValueError:
            raise StartupError(
                "storage must be a folder, or a URL like valkey://HOST:PORT/DB, redis://, rediss:// or unix://PATH"
            ) from None
    try:
        return DirectoryStore(Path(os.path.expanduser(config.storage)), config.storage_bytes)
    except (OSError, ValueError) as error:
        raise StartupError(f"storage cannot be used as a folder: {first_line(error)}") from None
