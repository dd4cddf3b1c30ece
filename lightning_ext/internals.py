"""Every use of Lightning's private names. tests/lightning/test_internals.py fails when one moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook


@contextmanager
def ddp_options(strategy: Any, options: dict[str, Any]) -> Iterator[None]:
    """Give DDP more arguments for the block only, since a process group cannot be pickled with a strategy."""
    before = strategy._ddp_kwargs
    strategy._ddp_kwargs = {**before, **options}
    try:
        yield
    finally:
        strategy._ddp_kwargs = before


def register_users_comm_hook(strategy: Any, ddp: Any) -> None:
    _register_ddp_comm_hook(
        ddp, strategy._ddp_comm_state, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper
    )
