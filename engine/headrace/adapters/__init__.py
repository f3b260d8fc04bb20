"""Low-rank adapters: reading them, and their caches in host memory and on the device."""
