"""Counts the terms that a batch's mean loss averaged."""

import math
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, Literal

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from rankwise.state.handover import tensors_in
from rankwise.state.position import StepInfo

# LightningCLI cannot save a string where a union has `Callable` before `Literal`.
PartCount = Literal["examples", "labels"] | Callable[[Any], Any]
Count = PartCount | dict[str, PartCount] | None
Number = float | torch.Tensor

_IGNORED_LABEL = -100
_WHOLE_LOSS = "loss"  # the name of the one part of a loss that has no others


class _Seen:
    """What a hook has seen. It only writes here, as torch.compile would make a graph for each value that it read."""

    shifts_labels = False
    is_compiled = False


class Counter:
    """Applies the `count` argument of `TokenMeanLoss` to batches."""

    def __init__(self, count: Count) -> None:
        given = list(count.values()) if isinstance(count, Mapping) else [count]
        if count is not None and not (given and all(map(_is_count, given))):
            raise TypeError(
                f"count={count!r:.60} does not say what the loss averages. Give 'examples', 'labels', a function such "
                "as lambda batch: (batch[1] != -100).sum(), a dict of those for a loss with several parts, or None "
                "for a loss that is a sum or weighted already."
            )
        self.count = count
        self.shifts_labels = False  # whether the model predicts no label for a row's first place
        self._hook: RemovableHandle | None = None
        self._seen = _Seen()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hook": None}

    @property
    def parts(self) -> Mapping[str, PartCount | None]:
        """The count of each part of the loss, by name."""
        return self.count if isinstance(self.count, Mapping) else {_WHOLE_LOSS: self.count}

    def watch_models(self) -> None:
        """Sees whether the labels go to a causal language model of transformers, which shifts them itself."""
        if "labels" in self.parts.values() and "transformers" in sys.modules and self._hook is None:
            self._seen = _Seen()
            self._hook = register_module_forward_hook(partial(_see_call, self._seen), with_kwargs=True)
            weakref.finalize(self, self._hook.remove)

    def end_forward(self) -> None:
        """Call after each forward pass. One training batch shows how the model is called."""
        if self._hook is not None:
            self.shifts_labels |= self._seen.shifts_labels
            if not self._seen.is_compiled:  # without the hook, the model would be compiled again
                self.stop_watching()

    def stop_watching(self) -> None:
        """Takes the hook of `watch_models` off again."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def prepare(self, batch: Any, step: StepInfo | None) -> Callable[[], Number]:
        """Like `prepare_parts`, for the first or only part of the loss."""
        count = next(iter(self.parts.values()))
        return self._prepare(count, batch, None if step is None else len(step.indices))

    def prepare_parts(self, batch: Any, examples: int | None) -> Callable[[], list[Number]]:
        """Looks at a batch before the training step can change it. Call the result after the forward pass."""
        prepared = [self._prepare(count, batch, examples) for count in self.parts.values()]
        return lambda: [count() for count in prepared]

    def _prepare(self, count: PartCount | None, batch: Any, examples: int | None) -> Callable[[], Number]:
        if count == "labels":
            labels, are_shifted = _labels_of(batch)
            return lambda: self._count_labels(labels, are_shifted=are_shifted)
        if count == "examples":
            terms: Number = _rows_of(batch) if examples is None else examples
        else:
            terms = 1 if count is None else _checked(count(batch))
        return lambda: terms

    def _count_labels(self, labels: torch.Tensor, *, are_shifted: bool) -> torch.Tensor:
        if self.shifts_labels and not are_shifted:
            labels = labels[..., 1:]
        return torch.count_nonzero(labels != _IGNORED_LABEL)


def is_on_host(terms: Number) -> bool:
    """Whether a count can be read without waiting for a device."""
    return not isinstance(terms, torch.Tensor) or terms.is_cpu


def read(terms: Number) -> float:
    """A count as a number. The host waits if it is on a device."""
    return float(terms.tolist() if isinstance(terms, torch.Tensor) else terms)  # type: ignore[arg-type]


def _is_count(count: Any) -> bool:
    return callable(count) or (isinstance(count, str) and count in ("examples", "labels"))


def _see_call(seen: _Seen, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    if torch.compiler.is_compiling():
        seen.is_compiled = True
    if kwargs.get("labels") is not None and shifts_labels(module):
        seen.shifts_labels = True


def is_causal_language_model(module: torch.nn.Module) -> bool:
    """Whether this is a model of transformers, or a PEFT wrapper of one, whose loss predicts each next token."""
    if not hasattr(module, "can_generate"):
        return False
    model: Any = module
    # Speech models with a CTC head and encoder-decoder models get labels that need no shift.
    return bool(model.can_generate()) and not getattr(model.config, "is_encoder_decoder", False)


def shifts_labels(module: torch.nn.Module) -> bool:
    """Whether this model of transformers predicts no label for a row's first place."""
    if not is_causal_language_model(module):
        return False
    # The decoder half of a model such as BART takes labels that are shifted already.
    return not hasattr(module.config, "decoder_layers")


def _labels_of(batch: Any) -> tuple[torch.Tensor, bool]:
    """The labels, and whether a collator has shifted them already."""
    if isinstance(batch, Mapping):
        for key in ("shift_labels", "labels"):
            if isinstance(batch.get(key), torch.Tensor):
                return batch[key], key == "shift_labels"
    found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"the type {type(batch).__name__}"
    raise ValueError(
        f"count='labels' needs a tensor under batch['labels'], but the batch has {found}, so its loss cannot be "
        "weighted. Give count= a function, such as lambda batch: (batch[1] != -100).sum()."
    )


def _rows_of(batch: Any) -> int:
    sizes = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    if len(sizes) != 1:
        raise ValueError(
            f"count='examples' cannot tell how many examples this batch holds: it comes from no single loader of "
            f"ours, and its tensors have {sorted(sizes)} rows. Give count= a function that says so."
        )
    return sizes.pop()


def _checked(terms: Any) -> Number:
    if isinstance(terms, torch.Tensor) and terms.numel() == 1:
        return terms.detach().reshape(()) if terms.ndim or terms.requires_grad else terms
    if isinstance(terms, Real) and 0 <= float(terms) < math.inf:
        return float(terms)
    raise ValueError(
        f"count returned {terms!r:.80}, which cannot weight a loss. Return one number, zero or more: how many "
        "terms the loss averaged, such as (labels != -100).sum()."
    )
