"""KV blocks that outlive the engine: in a directory, or in Valkey or Redis. No torch."""
