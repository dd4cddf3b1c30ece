"""What a thread is doing, read from its Python stack."""

import os
import traceback
from types import FrameType

BACKWARD = "in the backward pass"
# (part of a path, function names or None for any, activity). The first row that matches any frame wins.
_ACTIVITIES = (
    ("rankwise/watchdog/", ("start",), "starting up"),
    ("torch/utils/data/", None, "loading a batch"),
    ("rankwise/loading/", ("__iter__", "__next__"), "loading a batch"),
    ("torch/serialization.py", ("save",), "saving a checkpoint"),
    ("", ("save_checkpoint", "save_state"), "saving a checkpoint"),
    ("torch/serialization.py", ("load",), "loading a checkpoint"),
    ("torch/_dynamo/convert_frame.py", None, "compiling"),
    ("torch/_inductor/compile_fx.py", None, "compiling"),
    ("torch/autograd/", ("backward",), BACKWARD),
    ("", ("validation_step",), "in validation_step"),
    ("", ("training_step",), "in training_step"),
    ("", ("forward",), "in the forward pass"),
    ("torch/optim/", ("step",), "in the optimizer's step"),
)
_DEPTH = 14


def activity(frame: FrameType | None) -> str:
    """A few words that stay the same while the thread is at one task."""
    if frame is None:
        return ""
    codes = [outer.f_code for outer, _ in traceback.walk_stack(frame)]
    places = [(code.co_filename.replace(os.sep, "/"), code.co_name) for code in codes]
    for part, functions, words in _ACTIVITIES:
        if any((functions is None or name in functions) and part in path for path, name in places):
            return words
    path, name = next((place for place in places if "/torch/" not in place[0]), places[0])
    return f"in {name} ({os.path.basename(path)})"


def format_stack(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, _DEPTH)) if frame else ""


def format_error(error: BaseException) -> str:
    """The traceback, cut to a size that every rank can afford to post."""
    frames = traceback.format_tb(error.__traceback__, -_DEPTH)
    return "".join(frames) + f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
