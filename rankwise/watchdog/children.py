"""Hears the error that ends a child of multiprocessing, as under `torch.multiprocessing.spawn`.

multiprocessing catches that error itself, so `sys.excepthook` is never called.
"""

import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

_UNRESERVED_TOOL_IDS = (3, 4)


def call_at_end(function: Callable[[], None]) -> Callable[[], None]:
    """Calls `function` as this child ends, with its error, if any, in `sys.exc_info()`. Returns what cancels that."""
    # Python 3.11 runs finalizers while the error is on its way out. Later versions run them once it is forgotten.
    finalizer = Finalize(None, function, exitpriority=100)
    monitoring: Any = getattr(sys, "monitoring", None)
    free_ids = [tool for tool in _UNRESERVED_TOOL_IDS if monitoring and monitoring.get_tool(tool) is None]
    if not free_ids:
        return finalizer.cancel
    tool, pid = free_ids[0], os.getpid()
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    watched = {frame.f_code for frame in callers if frame.f_globals.get("__name__") == "multiprocessing.process"}

    def on_line(*_: object) -> None:
        if sys.exc_info()[1] is not None and os.getpid() == pid:
            finalizer()

    def cancel() -> None:
        finalizer.cancel()
        for code in watched:
            monitoring.set_local_events(tool, code, monitoring.events.NO_EVENTS)
        monitoring.register_callback(tool, monitoring.events.LINE, None)
        monitoring.free_tool_id(tool)

    # Only multiprocessing's own lines are watched, which run next when the child's function has ended.
    monitoring.use_tool_id(tool, "rankwise")
    monitoring.register_callback(tool, monitoring.events.LINE, on_line)
    for code in watched:
        monitoring.set_local_events(tool, code, monitoring.events.LINE)
    return cancel
