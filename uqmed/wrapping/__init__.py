"""Adding uncertainty to someone else's MONAI bundle."""

from uqmed.wrapping.original import Original, original_network

__all__ = ["Original", "original_network"]
