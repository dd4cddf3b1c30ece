"""The packing collator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rankwise.loading.budget_check import check_size
from rankwise.loading.fields import IGNORED_LABEL, Field, describe, fields_of, is_label, rebuild


class PackCollator:
    """Joins examples into one row that a causal language model of transformers reads as separate examples.

    Use it with `packed=True`, and call `check_packing` once, as some models leak whatever the collator does. It uses
    no communication.

    An example is a dict with `input_ids`, or the ids alone. The labels are the ids unless the example has its own,
    and no label is predicted across a border. Other fields with an entry for each token are joined too. The batch
    marks the borders for every kind of attention: `position_ids` and `use_cache=False` for sdpa and eager,
    `cu_seq_lens_*` and `max_length_*` for flash attention, and `seq_idx` for recurrent kernels.

    Example:
        >>> batch = PackCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
        >>> batch["position_ids"], batch["labels"]
        (tensor([[0, 1, 2, 0, 1]]), tensor([[-100,    6,    7, -100,    9]]))
    """

    def __call__(self, examples: Sequence[Any]) -> dict[str, Any]:
        if getattr(examples, "shape", None) is not None:
            raise ValueError("PackCollator cannot fill the shapes of FixedShapes. Use PadCollator(), or packed=True.")
        rows = [example if isinstance(example, Mapping) else {"input_ids": example} for example in examples]
        fields = {field.path: field for field in fields_of(rows)}
        tokens = fields.get(("input_ids",))
        if tokens is None or len(tokens.largest_shape()) != 1:
            raise ValueError(
                f"PackCollator needs one sequence of token ids under 'input_ids', but got {rows[0]!r:.80}. Tokenize "
                "the examples first, or use PadCollator() without packed=True."
            )
        sizes = tokens.sizes_by_axis()[0]
        batch = rebuild(rows[0], {path: _join(field, sizes) for path, field in fields.items()})
        example_of_token = torch.repeat_interleave(torch.tensor(sizes))

        # With a mask, transformers would ignore the borders. Tokens that it hides are padding, and are left out.
        mask = batch.pop("attention_mask", None)
        if mask is not None and not mask.all():
            is_real = mask[0].bool()
            example_of_token = example_of_token[is_real]
            for path, field in fields.items():
                if len(path) == 1 and path[0] in batch and _is_by_token(field, sizes):
                    batch[path[0]] = batch[path[0]][:, is_real]

        limits = getattr(examples, "limits", None)
        if limits is not None:
            check_size(len(example_of_token), len(examples), limits)
        batch |= _borders(torch.bincount(example_of_token, minlength=len(rows)))
        batch["input_ids"] = batch["input_ids"].long()
        labels = batch.get("labels", batch["input_ids"]).long()
        # The model predicts each label from the token before it, which for the first is another example's.
        batch["labels"] = labels.masked_fill(batch["position_ids"] == 0, IGNORED_LABEL)
        return batch


def _is_by_token(field: Field, sizes: Sequence[int]) -> bool:
    return field.sizes_by_axis()[:1] == [sizes]


def _join(field: Field, sizes: Sequence[int]) -> Any:
    if field.tensors is None:
        return field.values
    if _is_by_token(field, sizes) and field.varying_axes() in ((), (0,)):
        return torch.cat(field.tensors).unsqueeze(0)
    if field.varying_axes() or is_label(field.path[-1]):
        raise ValueError(
            f"{describe(field.path)} does not have one entry for each token, so it cannot be packed with them. Packing "
            "is for causal language models. Use PadCollator() without packed=True."
        )
    return torch.stack(field.tensors)


def _borders(sizes: torch.Tensor) -> dict[str, Any]:
    """What tells a model where the examples of these sizes start."""
    sizes = sizes[sizes > 0]  # flash attention takes no empty sequence
    bounds = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    example_of_token = torch.repeat_interleave(sizes)
    positions = torch.arange(len(example_of_token)) - bounds[example_of_token]
    longest = max(sizes.tolist(), default=0)
    return {
        "position_ids": positions.unsqueeze(0),
        "seq_idx": example_of_token.int().unsqueeze(0),
        "cu_seq_lens_q": bounds.int(),
        "cu_seq_lens_k": bounds.int(),
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }
