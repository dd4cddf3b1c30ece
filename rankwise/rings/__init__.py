"""Process groups by ring id, gradient reduction over them, and failures that name the rank."""

from rankwise.rings.devices import DeviceRings, open_device_rings
from rankwise.rings.gradients import reduce_over_rings
from rankwise.rings.layout import Ring, RingLayoutError
from rankwise.rings.modes import failure_mode
from rankwise.rings.parts import gather_parts, own_part
from rankwise.rings.registry import RingLookupError, Rings, open_rings
from rankwise.rings.watch.watchdog import Watchdog

__all__ = [
    "DeviceRings",
    "Ring",
    "RingLayoutError",
    "RingLookupError",
    "Rings",
    "Watchdog",
    "failure_mode",
    "gather_parts",
    "open_device_rings",
    "open_rings",
    "own_part",
    "reduce_over_rings",
]
