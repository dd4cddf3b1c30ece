"""Leaves a model as it was found, after a check or a search has run it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from rankwise.state.handover import tensors_in
from rankwise.state.randomness import random_state, set_random_state

_PLAIN = (bool, int, float, torch.Tensor, type(None))


def accelerators_of(model: torch.nn.Module) -> set[torch.device]:
    """The devices other than the CPU that hold a part of the model."""
    tensors = (*model.parameters(), *model.buffers())
    return {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}


@contextmanager
def after_forward(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what forward passes do: to modes, buffers, counters, caches, sharding and random streams."""
    parameters = list(model.parameters())
    with ExitStack() as undo:
        for device in (torch.device("cpu"), *accelerators_of(model)):
            undo.callback(set_random_state, random_state(device), device)
        for buffer in model.buffers():
            if buffer.is_floating_point() or buffer.ndim < 2:  # the others are masks and quantized weights
                _keep_values(buffer, undo)
        for module in model.modules():
            _keep_attributes(module, undo)
        undo.callback(_reshard, model, parameters)
        yield


@contextmanager
def after_training(model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """As `after_forward`, and puts back the weights, gradients and optimizer too. It starts with no gradients."""
    groups = [] if optimizer is None else optimizer.param_groups
    parameters = dict.fromkeys([*model.parameters(), *(parameter for group in groups for parameter in group["params"])])
    with ExitStack() as undo:
        for parameter in parameters:
            if not _is_quantized(parameter):
                _keep_values(parameter, undo)
            if parameter.grad is not None:
                _keep_values(parameter.grad, undo)
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        if optimizer is not None:
            # Not by `load_state_dict`, which rounds the state to each parameter's type.
            undo.callback(_refill, optimizer.state, dict(optimizer.state))
            for entries in (*groups, *optimizer.state.values()):
                _keep_entries(entries, undo)
        with after_forward(model):
            yield


def _keep_values(tensor: torch.Tensor, undo: ExitStack) -> None:
    """The copy waits on the CPU, so that it takes none of the memory that is being measured."""
    if not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
        undo.callback(_put_back, tensor, _own_part(tensor).to("cpu", copy=True))


def _put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    own = _own_part(tensor)
    if 0 not in own.stride():  # an expanded tensor cannot be written to
        with torch.inference_mode(own.is_inference()), torch.no_grad():
            own.copy_(values)


def _own_part(tensor: Any) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # a DTensor


def _is_quantized(parameter: torch.Tensor) -> bool:
    """Such weights are frozen, and writing to them could round them a second time."""
    return not parameter.requires_grad and (parameter.itemsize == 1 or type(_own_part(parameter)) is not torch.Tensor)


def _keep_attributes(module: torch.nn.Module, undo: ExitStack) -> None:
    """A module may replace a buffer, such as a cache that grows, and note its size beside it."""
    undo.callback(setattr, module, "training", module.training)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        undo.callback(setattr, module, name, buffer)
    # The wrappers for distributed training set themselves up in their first pass, which cannot be half undone.
    if not type(module).__module__.startswith(("torch.", "deepspeed.")):
        plain = {name: value for name, value in vars(module).items() if isinstance(value, _PLAIN)}
        undo.callback(vars(module).update, plain)


def _keep_entries(entries: dict[Any, Any], undo: ExitStack) -> None:
    """For an optimizer's group, or its state for one parameter."""
    state = {name: value for name, value in entries.items() if name != "params"}
    for tensor in tensors_in(state):
        _keep_values(tensor, undo)
    lists = {name: copy.copy(value) for name, value in state.items() if isinstance(value, list)}
    undo.callback(_refill, entries, {**entries, **lists})


def _refill(entries: dict[Any, Any], earlier: dict[Any, Any]) -> None:
    entries.clear()
    entries.update(earlier)


def _reshard(model: torch.nn.Module, parameters: list[torch.nn.Parameter]) -> None:
    """After a forward pass FSDP2's root holds gathered parameters, and an optimizer made then would train nothing."""
    if list(map(id, model.parameters())) != list(map(id, parameters)):
        for module in model.modules():
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()
