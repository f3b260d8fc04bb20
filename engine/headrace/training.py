"""What a trainer needs to send weights to an engine. Importing it imports torch."""

from headrace.control.groups import WeightsGroup
from headrace.control.transport import share_weights

__all__ = ["WeightsGroup", "share_weights"]
