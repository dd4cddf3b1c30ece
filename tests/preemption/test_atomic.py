"""A kill or a full disk at each file operation of a save leaves the old checkpoint or the new one."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration

from rankwise import Preemption
from rankwise.preemption.atomic import atomic_path
from tests.preemption.recipes import RECIPES, in_folder, run_alone, run_recipe
from tests.ranks import run_ranks

CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate", "os.chmod"}
FAULTS = ["kill", "full disk"]
NO_FAULT, FAULT = 0, 7


class Fault:
    """Strikes at the nth change to a file within `Preemption.save`. A disk that is full stays full."""

    def __init__(self, kind, at):
        self.kind, self.countdown = kind, at
        self.is_saving = self.has_struck = False

    def __call__(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not self.is_saving or not (writes or event in CHANGES):
            return
        if event == "os.rename" and os.path.dirname(arguments[0]) == tempfile.gettempdir():
            raise OSError(errno.EXDEV, "as on a cluster, the temporary folder is on another file system")
        self.countdown -= 1
        if self.countdown >= 0:
            return
        self.has_struck = True
        # The next write is then cut short, also in compiled code.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
        if self.kind == "kill":
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            if not writes:
                os.kill(os.getpid(), signal.SIGKILL)
        elif not writes and event not in ("os.remove", "os.rmdir"):
            raise OSError(errno.ENOSPC, "No space left on device")


def strikes(kind, at, function, *arguments):
    """Calls a function in a forked process, and says whether its save had that many file operations."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (NO_FAULT, FAULT, -signal.SIGKILL, -signal.SIGXFSZ)
        return status != NO_FAULT
    fault, save = Fault(kind, at), Preemption.save

    def save_with_fault(preemption):
        fault.is_saving = True
        save(preemption)
        fault.is_saving = False

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        Preemption.save = save_with_fault
        sys.addaudithook(fault)
        function(*arguments)
        os._exit(FAULT if fault.has_struck else NO_FAULT)
    except BaseException:
        if not fault.has_struck:
            traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(FAULT if fault.has_struck else 1)


def each_fault(kind, function, *arguments):
    """Yields in a copy of the working folder, after a fault at each operation in turn and then after none."""
    os.fsync = lambda _: None  # it is slow, and only a power cut would show the difference
    home = Path.cwd()
    copy = home.with_name(f"{home.name}-copy")
    for at in itertools.count():
        shutil.copytree(home, copy, symlinks=True)
        with contextlib.chdir(copy):
            has_struck = strikes(kind, at, function, *arguments)
            yield
        shutil.rmtree(copy)
        if not has_struck:
            return


FILES = {"file": [""], "folder": ["weights", "position", "shards/0", "shards/1"]}


def write(files, text):
    def save(path):
        for file in files:
            Path(path, file).parent.mkdir(parents=True, exist_ok=True)
            Path(path, file).write_text(text)

    with Preemption(save, "run/last") as preemption:
        preemption.save()


def read(files):
    """The one text that all files hold, or None if there is no checkpoint."""
    if not os.path.exists("run/last"):
        return None
    (text,) = {Path("run/last", file).read_text() for file in files}
    return text


def assert_old_then_new(found, old, new):
    assert len(found) > 3
    assert [value for value, _ in itertools.groupby(found)] == [old, new], found


def _plain_saves(kind, files):
    for old in (None, "old"):
        in_folder(f"from {old}")
        if old:
            write(files, old)
        found = []
        for _ in each_fault(kind, write, files, "new"):
            found.append(read(files))
            write(files, "next")  # which clears up
            assert read(files) == "next"
            assert not [path for path in Path().rglob("*") if path.is_symlink() or path.name.startswith(".")]
        assert_old_then_new(found, old, "new")
        os.chdir("..")


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("shape", FILES)
def test_a_plain_loops_save(kind, shape):
    run_alone(_plain_saves, kind, FILES[shape])


def _two_faults_running():
    in_folder("start")
    files = ["weights", "position"]
    write(files, "old")
    for _ in each_fault("kill", write, files, "new"):
        if any(path.is_symlink() for path in Path("run/last").iterdir()):
            before = read(files)
            assert_old_then_new([read(files) for _ in each_fault("kill", write, files, "next")], before, "next")


@pytest.mark.slow
def test_a_kill_while_clearing_up_after_a_kill():
    run_alone(_two_faults_running)


NUMBERED = (
    RECIPES["accelerate"]
    .replace('exists(f"{folder}/state")', 'exists("run/checkpoints")')
    .replace('load_state(f"{folder}/state")', "load_state()")
    .replace(', f"{folder}/state"', "")
)
SCRIPTS = {
    "accelerate": ("accelerate", "run"),
    "numbered": ("accelerate", "run"),
    "fabric": ("fabric", "run"),
    "fabric, remote": ("fabric", "bucket://run"),
    "lightning": ("lightning", "run"),
    "lightning, remote": ("lightning", "bucket://run"),
}


def _run(script, signal_at):
    if script != "numbered":
        return run_recipe(*SCRIPTS[script], signal_at)
    naming = ProjectConfiguration("run", automatic_checkpoint_naming=True, total_limit=1)
    return run_recipe(*SCRIPTS[script], signal_at, NUMBERED, project_config=naming)


def _restarts(kind, script, old_step):
    in_folder("unbroken")
    unbroken = _run(script, None)[0].result()
    in_folder("../start")
    if old_step:
        _run(script, old_step)
    found = []
    for _ in each_fault(kind, _run, script, 2):
        model, status = _run(script, None)
        assert status == 0
        assert torch.equal(model.result(), unbroken)
        found.append(model.first_step)
    assert_old_then_new(found, old_step, 2)


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("old_step", [0, 1])
@pytest.mark.parametrize(
    "script", [name if name == "accelerate" else pytest.param(name, marks=pytest.mark.slow) for name in SCRIPTS]
)
def test_a_recipe_restarts_to_the_unbroken_runs_weights(kind, script, old_step):
    run_alone(_restarts, kind, script, old_step)


def _each_rank_writes(shared):
    rank = dist.get_rank()
    folder = Path("state" if shared else f"node-{rank // 2}")
    for text in ("old", "new"):
        with atomic_path(folder) as temporary:
            Path(temporary).mkdir(exist_ok=True)
            Path(temporary, str(rank)).write_text(text)
        found = {path.name: path.read_text() for path in folder.iterdir()}
        dist.barrier()
    return found


def test_nodes_may_share_a_file_system_or_have_their_own():
    assert run_ranks(_each_rank_writes, 3, True) == [dict.fromkeys("012", "new")] * 3
    assert run_ranks(_each_rank_writes, 3, False) == [dict.fromkeys(ranks, "new") for ranks in ("01", "01", "2")]


@pytest.mark.parametrize("missing", ["link", "symlink"])
def test_a_file_system_without_links(tmp_path, monkeypatch, missing):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.chdir(tmp_path)
    write(FILES["folder"], "old")
    monkeypatch.setattr(os, missing, refuse)
    with pytest.warns(UserWarning, match="no symbolic links") if missing == "symlink" else contextlib.nullcontext():
        write(FILES["folder"], "new")
    assert read(FILES["folder"]) == "new"
