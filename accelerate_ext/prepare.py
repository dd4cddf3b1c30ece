"""Fits a loader to an Accelerator."""

from functools import partial

from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device

from accelerate_ext import internals
from accelerate_ext.gather import gather_for_metrics
from accelerate_ext.loader import PreparedLoader
from rankwise.distributed.deepspeed import check_data_parallel
from rankwise.distributed.groups import connect_world
from rankwise.loading.loader import Batch, Loader


def prepare_loader(accelerator: Accelerator, loader: Loader[Batch] | PreparedLoader[Batch]) -> PreparedLoader[Batch]:
    """Fits one of our loaders to the job, in place of `accelerator.prepare`. Every rank must call.

    The loader gets its dataloader rank and device placement, `accumulate` steps on its last batch, `save_state` and
    `load_state` keep its position, and `gather_for_metrics` takes its uneven batches. With `step_tokens`, the
    Accelerator gets the accumulation that the loader needs.

    Args:
        accelerator: The job's Accelerator.
        loader: One of our loaders. Put any wrapper, such as a prefetcher, around the result.

    Example:
        >>> loader = prepare_loader(accelerator, BucketLoader(dataset, lengths, max_tokens=4096))
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if not isinstance(loader, Loader):
        raise TypeError(
            f"prepare_loader cannot set epochs on or resume a {type(loader).__name__}. Give it "
            "BucketLoader(dataset, lengths, max_tokens=...), and give ordinary loaders to accelerator.prepare."
        )
    internals.check_private_names(accelerator)
    if accelerator.num_processes > 1 and loader.membership.given is None:
        connect_world("prepare_loader")
    loader.membership.bind(*(loader.membership.given or dataloader_ranks(accelerator)))
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.is_auto("train_micro_batch_size_per_gpu"):
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1  # it only enters DeepSpeed's own reports
    prepared = PreparedLoader(accelerator, loader)
    if accelerator.device_placement:
        non_blocking = accelerator.dataloader_config.non_blocking
        prepared.loop.to_device = partial(send_to_device, device=accelerator.device, non_blocking=non_blocking)
    accelerator.register_for_checkpointing(prepared)
    # Accelerate has no hook for this, so it is replaced on this one object.
    accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator)
    return prepared


def dataloader_ranks(accelerator: Accelerator) -> tuple[int, int]:
    """The number of dataloader ranks, and this process's. Ranks that hold parts of one model share one."""
    if accelerator.distributed_type in (DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise RuntimeError(
            f"Under {accelerator.distributed_type.value} the ranks cannot check that they share one plan, so "
            "examples could be lost. Launch with DDP, FSDP or DeepSpeed."
        )
    config = accelerator.parallelism_config
    if (plugin := accelerator.state.deepspeed_plugin) is not None:
        sequence_size = {"sequence_parallel_size": config.sp_size} if config else {}
        check_data_parallel({**plugin.deepspeed_config, **sequence_size})
    if hasattr(accelerator, "rings"):
        ranks = accelerator.rings.sampler_kwargs
        return ranks["num_replicas"], ranks["rank"]
    parts = config.non_data_parallel_size if config else 1  # the mesh's innermost dimensions
    return accelerator.num_processes // parts, accelerator.process_index // parts
