"""LoRA adapters, from a folder or a request to the device.

`folders` and `tensors` read an adapter's matrices. The `AdapterStore` caches adapters in host memory, the `AdapterBank`
owns the slots on the device, and the scheduler's `SlotCache` decides which adapter is in which slot.
"""
