"""Process groups by ring id, and gradient reduction over them."""

from rankwise.distributed.rings.devices import DeviceRings, open_device_rings
from rankwise.distributed.rings.gradients import reduce_over_rings
from rankwise.distributed.rings.layout import Ring, RingLayoutError
from rankwise.distributed.rings.parts import gather_parts, own_part
from rankwise.distributed.rings.registry import RingLookupError, Rings, open_rings

__all__ = [
    "DeviceRings",
    "Ring",
    "RingLayoutError",
    "RingLookupError",
    "Rings",
    "gather_parts",
    "open_device_rings",
    "open_rings",
    "own_part",
    "reduce_over_rings",
]
