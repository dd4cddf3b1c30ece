"""`transformers.Trainer` and its subclasses over our loaders. docs/transformers.md describes their use."""

from rankwise.extras import require

require("bucketed and BucketTrainer", "transformers", extra="transformers")

from accelerate_ext.trainer.arguments import BucketingArguments
from accelerate_ext.trainer.classes import BucketTrainer, bucketed
from accelerate_ext.trainer.progress import GlobalProgressBar

__all__ = ["BucketTrainer", "BucketingArguments", "GlobalProgressBar", "bucketed"]
