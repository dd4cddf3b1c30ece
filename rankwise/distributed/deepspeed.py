"""What both adapters need to know of a DeepSpeed config. It does not import that package."""

from collections.abc import Mapping
from typing import Any


def check_data_parallel(config: Mapping[str, Any]) -> None:
    """Refuses a config under which a process's rank is not its dataloader rank."""
    sizes = {
        "tensor_parallel.autotp_size": config.get("tensor_parallel", {}).get("autotp_size"),
        "sequence_parallel_size": config.get("sequence_parallel_size"),
    }
    for name, size in sizes.items():
        if isinstance(size, int) and size > 1:
            raise RuntimeError(
                f"With DeepSpeed's {name}={size}, it is not known which ranks must read the same batches, so examples "
                "would be lost or repeated. Use ZeRO alone, or FSDP with tensor or context parallelism."
            )
