"""Process groups by ring id, gradient reduction over them, and failures that name the rank."""

from rankwise.rings.layout import Ring, RingLayoutError
from rankwise.rings.registry import RingLookupError, Rings, open_rings

__all__ = ["Ring", "RingLayoutError", "RingLookupError", "Rings", "open_rings"]
