"""A loss that is a sum of several means, each over its own count."""

from collections.abc import Collection
from typing import Any

import torch

_KEY = "rankwise.parts"
_SEARCH_DEPTH = 8


@torch.compiler.disable
def sum_of_parts(**parts: torch.Tensor) -> torch.Tensor:
    """Adds up a loss whose parts are means over different things, so that each is weighted by its own count.

    Give `count` a dict with the same names, and use the result as you would the plain sum.

    Args:
        parts: Each part's mean over the batch, already multiplied by any coefficient of yours.

    Example:
        >>> count = {"ctc": "examples", "attention": "labels"}
        >>> loss = sum_of_parts(ctc=0.3 * ctc_loss, attention=0.7 * attention_loss)
    """
    # Nodes of their own, so that other uses of the parts keep their gradient.
    own = {name: part.view_as(part) for name, part in parts.items()}
    total: Any = sum(own.values())
    if total.grad_fn is not None:
        total.grad_fn.metadata[_KEY] = own
    return total


def parts_of(loss: torch.Tensor, names: Collection[str]) -> dict[str, torch.Tensor]:
    """The parts that `sum_of_parts` added up. A framework may have scaled the sum since."""
    node: Any = loss.grad_fn
    for _ in range(_SEARCH_DEPTH):
        if node is None or _KEY in node.metadata:
            break
        inputs = [following for following, _ in node.next_functions if following is not None]
        node = inputs[0] if len(inputs) == 1 else None
    parts = None if node is None else node.metadata.get(_KEY)
    if parts is None or set(parts) != set(names):
        found = "is not made by sum_of_parts alone" if parts is None else f"has the parts {list(parts)}"
        arguments = ", ".join(f"{name}=..." for name in names)
        raise ValueError(
            f"count has the parts {list(names)}, but this loss {found}, so it cannot be weighted. Make the whole loss "
            f"with rankwise.sum_of_parts({arguments}), and add nothing to it afterwards."
        )
    return {name: parts[name] for name in names}
