"""rankwise for Accelerate, and for `transformers.Trainer` where that is installed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankwise.extras import require

require("accelerate_ext", "accelerate", extra="accelerate")

from accelerate_ext.loader import PreparedLoader
from accelerate_ext.loss import TokenMeanLoss
from accelerate_ext.predictions import predict, write_predictions
from accelerate_ext.preemption import SaveOnPreemption
from accelerate_ext.prepare import prepare_loader
from accelerate_ext.progress import progress
from accelerate_ext.rings import prepare_rings
from rankwise import api
from rankwise.api import *

if TYPE_CHECKING:
    from accelerate_ext.trainer import BucketingArguments, BucketTrainer, bucketed  # noqa: F401

__all__ = [
    "PreparedLoader",
    "SaveOnPreemption",
    "TokenMeanLoss",
    "predict",
    "prepare_loader",
    "prepare_rings",
    "progress",
    "write_predictions",
]
__all__ += api.__all__


def __getattr__(name: str) -> Any:
    if name not in ("BucketingArguments", "BucketTrainer", "bucketed"):
        raise AttributeError(f"module 'accelerate_ext' has no attribute {name!r}")
    return getattr(import_module("accelerate_ext.trainer"), name)  # transformers is optional, and slow to import
