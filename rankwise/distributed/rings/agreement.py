"""Ranks compare their ring settings before any of them acts on its own."""

import hashlib
import itertools
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankwise.distributed.check_in import EVERYONE, check_in
from rankwise.distributed.groups import gpus_are_settled, own_gpu_id
from rankwise.distributed.messages import name_ranks
from rankwise.distributed.rings.layout import RingLayoutError

_LONGEST_TEXT = 120  # a setting can list every rank, and every rank posts its settings
_MOST_VIEWS = 8


class Cluster(NamedTuple):
    """What the ranks learn of each other when they agree."""

    node_of_rank: list[int]
    gpus_are_settled: bool


def agree(caller: str, settings: Mapping[str, str], problem: str | None) -> Cluster:
    """Raise a `RingLayoutError` on every rank if one has a problem or the settings differ. Every rank must call."""
    post = make_post(settings, problem, node=_own_node(), gpu=own_gpu_id())
    return read_answer(check_in(caller, post, compare_posts))


def make_post(settings: Mapping[str, str], problem: str | None, *, node: str, gpu: str | None) -> dict[str, Any]:
    shortened = {name: _shorten(text) for name, text in settings.items()}
    return {
        "settings": shortened,
        "problem": problem and _shorten(problem, 8 * _LONGEST_TEXT),
        "node": node,
        "gpu": gpu,
    }


def compare_posts(posts: list[dict[str, Any]]) -> dict[str, Any]:
    """Rank 0's answer to all."""
    if error := _problems(posts) or _differences([post["settings"] for post in posts]):
        return {EVERYONE: {"error": error}}
    numbers: dict[str, int] = {}
    node_of_rank = [numbers.setdefault(post["node"], len(numbers)) for post in posts]
    # Launchers place ranks in a regular pattern, so the steps from rank to rank compress to almost nothing.
    node_steps = [after - before for before, after in itertools.pairwise([0, *node_of_rank])]
    return {EVERYONE: {"node_steps": node_steps, "gpus": gpus_are_settled([post["gpu"] for post in posts])}}


def read_answer(answer: dict[str, Any]) -> Cluster:
    if "error" in answer:
        raise RingLayoutError(answer["error"])
    return Cluster(list(itertools.accumulate(answer["node_steps"])), answer["gpus"])


def _problems(posts: list[dict[str, Any]]) -> str:
    holders = _ranks_by_value([post["problem"] for post in posts])
    lines = [f"{problem} (on {name_ranks(ranks)})" for problem, ranks in holders.items() if problem]
    return "\n".join(lines[:_MOST_VIEWS])


def _differences(all_settings: list[dict[str, str]]) -> str:
    lines = []
    for name in dict.fromkeys(name for settings in all_settings for name in settings):
        holders = _ranks_by_value([settings.get(name, "not declared") for settings in all_settings])
        if len(holders) > 1:
            views = [f"{name_ranks(ranks)}: {text}" for text, ranks in holders.items()]
            lines.append(f"The ranks differ on {name}. {'; '.join(views[:_MOST_VIEWS])}.")
    remedy = "That would hang or give wrong sums. Give every rank the same, whole layout and options."
    return "\n".join([*lines, remedy]) if lines else ""


def _ranks_by_value(values: Sequence[str | None]) -> dict[str | None, list[int]]:
    holders: dict[str | None, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)
    return holders


def _shorten(text: str, longest: int = _LONGEST_TEXT) -> str:
    """Texts that differ still do afterwards."""
    if len(text) <= longest:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{text[: longest // 2]} ... {text[-longest // 2 :]} (digest {digest})"


def _own_node() -> str:
    # The launcher's word counts too: several nodes can share a host name, as on loopback.
    variables = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")
    number = next((os.environ[name] for name in variables if name in os.environ), "")
    return f"{socket.gethostname()}/{number}"
