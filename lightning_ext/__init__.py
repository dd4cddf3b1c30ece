"""rankwise for PyTorch Lightning and Fabric. Importing it registers the "ddp_rings" strategy."""

from rankwise.extras import require

require("lightning_ext", "lightning", extra="lightning")

from lightning_ext.bucketing import Bucketing
from lightning_ext.fabric import setup_loader
from lightning_ext.fabric_rings import FabricRingStrategy
from lightning_ext.loss import TokenMeanLoss
from lightning_ext.preemption import SaveOnPreemption
from lightning_ext.progress import GlobalProgressBar
from lightning_ext.strategy import RingDDPStrategy
from lightning_ext.watchdog import RankWatchdog
from rankwise import api
from rankwise.api import *

__all__ = [
    "Bucketing",
    "FabricRingStrategy",
    "GlobalProgressBar",
    "RankWatchdog",
    "RingDDPStrategy",
    "SaveOnPreemption",
    "TokenMeanLoss",
    "setup_loader",
]
__all__ += api.__all__
