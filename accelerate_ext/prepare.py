"""Fits a loader to an Accelerator."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Unpack

from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from accelerate_ext import internals
from accelerate_ext.backward import WeightedBackward
from accelerate_ext.gather import gather_for_metrics
from accelerate_ext.loader import PreparedLoader, skip_first_batches
from accelerate_ext.loss import tell_loaders_loss_unit
from accelerate_ext.shared import shared
from accelerate_ext.takeover import TakenOverLoader, take_over_for
from rankwise.distributed.deepspeed import check_data_parallel
from rankwise.distributed.groups import connect_world
from rankwise.loading.loader import Loader
from rankwise.progress import print_once
from rankwise.takeover import Lengths, TakeoverOptions, start_line
from rankwise.takeover.options import checked_lengths
from rankwise.training.counts import Count


def prepare_loader(
    accelerator: Accelerator,
    loader: DataLoader[Any] | PreparedLoader[Any],
    *,
    lengths: Lengths | None = None,
    count: Literal["unset"] | Count = "unset",
    **options: Unpack[TakeoverOptions],
) -> PreparedLoader[Any]:
    """Makes an ordinary DataLoader batch by length, or fits one of our loaders to the job. Every rank must call.

    An ordinary DataLoader keeps its data, collator, workers and sampler's weights, and its number of batches and
    optimizer steps. No batch has more padded tokens than its largest could, and `accelerator.backward` weights each
    batch's mean loss by what it holds.

    The result has its dataloader rank and device placement, `accumulate` steps on its last batch, `save_state` and
    `load_state` keep its position, and `gather_for_metrics` takes its uneven batches. Where an optimizer step needs
    another number of batches, as with `step_tokens`, the Accelerator is given that accumulation.

    Args:
        accelerator: The job's Accelerator.
        loader: An ordinary DataLoader, prepared or not, or one of our loaders, which must not be prepared. Put any
            wrapper, such as a prefetcher, around the result.
        lengths: For an ordinary DataLoader, one length for each example of its dataset, or a function from an example
            to its length. An iterable dataset needs the function. With `groups` whose examples are each of one
            size, leave it out.
        count: What the loss is a mean of, as for `TokenMeanLoss`. With `lengths` it can be left unset where the loss
            is one plain mean over the batch's labels, mask or examples. Any other loss is then refused at one of the
            first backward passes.
        options: With `lengths`, further options of `BucketLoader`, such as `max_tokens` or `quadratic_length`.

    Example:
        >>> loader = prepare_loader(accelerator, loader, lengths=lambda row: len(row["input_ids"]))
    """
    lengths = checked_lengths("prepare_loader", lengths, options)
    internals.check_private_names(accelerator)
    is_ours = isinstance(loader, (Loader, PreparedLoader))
    if is_ours and lengths is not None:
        raise ValueError("This loader is bucketed already, so lengths= would do nothing. Leave it out.")
    if not is_ours and lengths is None:
        raise TypeError(
            f"prepare_loader cannot batch a {type(loader).__name__} by length without lengths=. Give it one length "
            "for each example, or a function such as lambda row: len(row['input_ids']), or give it a BucketLoader."
        )
    takeover = None
    if isinstance(loader, PreparedLoader):
        prepared = loader
    elif isinstance(loader, Loader):
        prepared = _fit_to_job(accelerator, loader, PreparedLoader)
    else:
        assert lengths is not None
        takeover = take_over_for(accelerator, loader, lengths, dataloader_ranks(accelerator)[0], dict(options))
        prepared = _fit_to_job(accelerator, takeover.loader, partial(TakenOverLoader, takeover=takeover))
    if lengths is not None or count != "unset":
        WeightedBackward(prepared.loop, count)
    shared(accelerator).loaders.append(prepared)
    tell_loaders_loss_unit(accelerator)
    if takeover is not None:
        print_once(start_line(takeover))
    return prepared


def _fit_to_job(
    accelerator: Accelerator, loader: Loader[Any], kind: Callable[..., PreparedLoader[Any]]
) -> PreparedLoader[Any]:
    if accelerator.num_processes > 1 and loader.membership.given is None:
        connect_world("prepare_loader")
    loader.membership.bind(*(loader.membership.given or dataloader_ranks(accelerator)))
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.is_auto("train_micro_batch_size_per_gpu"):
        # It only enters DeepSpeed's own reports.
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = loader.batch_size or 1
    prepared = kind(accelerator, loader)
    if accelerator.device_placement:
        non_blocking = accelerator.dataloader_config.non_blocking
        prepared.loop.to_device = partial(send_to_device, device=accelerator.device, non_blocking=non_blocking)
    accelerator.register_for_checkpointing(prepared)
    # Accelerate has no hook for these, so they are replaced on this one object.
    accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator)
    accelerator.skip_first_batches = partial(skip_first_batches, accelerator)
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
