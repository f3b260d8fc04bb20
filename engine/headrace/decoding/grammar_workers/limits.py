"""Limits what one grammar may cost. Times are CPU time, so a busy machine refuses nothing that an idle one accepts."""

COMPILE_SECONDS = 10
MASK_SECONDS = 2
MEMORY_BYTES = 2**30
"""The memory that one worker may allocate."""
TOTAL_MEMORY_BYTES = 4 * 2**30
"""The memory that all workers of an engine may hold together."""
UNCOUNTED_BYTES = 2**24
"""Each worker has this much outside that total, since it maps about as many pages of shared libraries."""
STACK_BYTES = 2**28
"""llguidance recurses once for each level of a grammar. Only the part of a stack that is used takes memory."""

COMPILE_TURN_SECONDS = (0.1, 1.0)
"""Each time that a compile passes one of these, it makes way for quicker ones. After the first, its priority is low."""
SLOW_NICENESS = 10
"""Slow compiles and slow masks run at a niceness that is this much above the engine's."""
