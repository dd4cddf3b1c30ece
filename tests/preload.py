"""What the fork server imports once, so that each rank starts in milliseconds."""

import accelerate  # noqa: F401
import lightning  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401  (optimizers import it on first use)
import torchmetrics  # noqa: F401

import accelerate_ext  # noqa: F401
import lightning_ext  # noqa: F401
