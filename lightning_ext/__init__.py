from lightning_ext.fabric_rings import FabricRingStrategy
from lightning_ext.strategy import RingDDPStrategy
from lightning_ext.watchdog import RankWatchdog

__all__ = ["FabricRingStrategy", "RankWatchdog", "RingDDPStrategy"]
