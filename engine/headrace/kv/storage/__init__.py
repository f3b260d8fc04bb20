"""The lowest tier of the KV cache, which outlives the process and which several servers may share.

`Storage` is what the step loop sees. Its threads read and write a `Store`, which is a `DirectoryStore` or a
`RemoteStore`. `EntryFormat` turns a block into the entry that a store holds, and that a KV transfer sends.
"""
