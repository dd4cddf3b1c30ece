"""Lets `pytest -m gpu` run on a GPU machine that lacks the packages which only other tests import."""

import re


def pytest_ignore_collect(collection_path, config):
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        has_gpu_tests = re.search(r"mark\.gpu|each_backend", collection_path.read_text(encoding="utf-8"))
        return None if has_gpu_tests else True
    return None
