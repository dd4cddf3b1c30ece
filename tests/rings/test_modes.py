import os

import pytest

from rankwise.distributed.failure_modes import ASYNC, BLOCKING, current_mode, failure_mode
from rankwise.watchdog.watchdog import Watchdog


@pytest.fixture(autouse=True)
def clean_environment():
    for name in (BLOCKING, ASYNC, "NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING", "TORCHELASTIC_RUN_ID"):
        os.environ.pop(name, None)


@pytest.mark.parametrize(
    ("mode", "own", "expected"),
    [
        ("exit", {}, ("0", "3")),
        ("exit", {ASYNC: "1"}, ("0", "1")),
        ("exit", {BLOCKING: "0", "NCCL_BLOCKING_WAIT": "1"}, ("0", "3")),
        ("raise", {}, ("0", "2")),
        ("raise", {ASYNC: "1", "TORCHELASTIC_RUN_ID": "x"}, ("0", "2")),
        ("raise", {BLOCKING: "true", ASYNC: "3"}, ("1", "2")),
    ],
)
def test_a_mode_sets_both_variables_and_puts_them_back(mode, own, expected):
    os.environ.update(own)
    before = dict(os.environ)
    with failure_mode(mode):
        assert (os.environ[BLOCKING], os.environ[ASYNC], current_mode()) == (*expected, mode)
    assert os.environ == before


@pytest.mark.parametrize(
    ("mode", "name", "value"),
    [
        ("exit", BLOCKING, "1"),
        ("exit", "NCCL_BLOCKING_WAIT", "1"),
        ("exit", ASYNC, "0"),
        ("exit", "NCCL_ASYNC_ERROR_HANDLING", "2"),
        ("raise", ASYNC, "3"),
        ("raise", ASYNC, "1"),
    ],
)
def test_a_conflict_names_the_variable(mode, name, value):
    os.environ[name] = value
    with pytest.raises(ValueError, match=f"but {name}={value} in the environment"):
        failure_mode(mode)


def test_an_unknown_mode():
    with pytest.raises(ValueError, match="'abort' is not one of"):
        failure_mode("abort")


def test_the_watchdog_idles_in_one_process_and_is_loud_if_started_too_early():
    with pytest.raises(ZeroDivisionError), Watchdog():
        _ = 1 / 0
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(RuntimeError, match="needs the job's process group"):
        Watchdog().start()
