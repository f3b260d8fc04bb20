"""From a checkpoint to a list of kernel calls."""
