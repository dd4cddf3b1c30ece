"""The core's public names, which `rankwise` and both adapters offer."""

from rankwise.distributed import rings
from rankwise.distributed.exchange import StreamError
from rankwise.distributed.failure_modes import failure_mode
from rankwise.distributed.rings import *  # noqa: F403
from rankwise.lengths.cache import compute_lengths
from rankwise.lengths.manifests import read_lengths
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.loading.chain_loader import BucketChainLoader
from rankwise.loading.pack_collator import PackCollator
from rankwise.loading.pad_collator import PadCollator
from rankwise.loading.sampler import DistributedBucketSampler
from rankwise.loading.stream_loader import StreamBucketLoader
from rankwise.planning import Buckets, FixedShapes
from rankwise.preemption import Preemption
from rankwise.progress import print_once
from rankwise.sources.collating import BadExampleError
from rankwise.sources.mix import Mix
from rankwise.sources.pieces import Pieces
from rankwise.sources.shards import Shards
from rankwise.state.position import PositionError, StepInfo
from rankwise.training.budget import find_max_tokens
from rankwise.training.packing_check import check_packing
from rankwise.training.parts import sum_of_parts
from rankwise.training.quadratic import find_quadratic_length
from rankwise.watchdog.watchdog import Watchdog

__all__ = [
    "BadExampleError",
    "BucketChainLoader",
    "BucketLoader",
    "Buckets",
    "DistributedBucketSampler",
    "FixedShapes",
    "Mix",
    "PackCollator",
    "PadCollator",
    "Pieces",
    "PositionError",
    "Preemption",
    "Shards",
    "StepInfo",
    "StreamBucketLoader",
    "StreamError",
    "Watchdog",
    "check_packing",
    "compute_lengths",
    "failure_mode",
    "find_max_tokens",
    "find_quadratic_length",
    "print_once",
    "read_lengths",
    "sum_of_parts",
]
__all__ += rings.__all__
