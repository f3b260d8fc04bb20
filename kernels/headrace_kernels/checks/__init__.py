"""The kernel calls on which each backend is compared with the reference, by name."""

from headrace_kernels.checks import adapters, formats, heads, layers

CHECKS = layers.CHECKS | heads.CHECKS | adapters.CHECKS | formats.CHECKS
