"""A save that dies half-way leaves the previous file whole.

The kernel's limit on file size stops the write for real: as an error, like a full disk, or with
the signal that kills the process on the spot.
"""

import itertools
import os
import signal
import subprocess
import sys

import pytest
from killing import is_killed

import sparselayers as sl
from sparselayers.checkpoint.files import publish_folder, staging_folder

LIMIT = 50_000
SAVE = f"""
import resource, signal, sys
import sparselayers as sl

layer = sl.SparseLinear(500, 500, sparsity=0.5)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({LIMIT}, {LIMIT}))
try:
    sl.save(layer, sys.argv[1])
except OSError as error:
    print(error)
    sys.exit(28)
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs resource limits")


def failing_save(path, handler):
    sl.save(sl.SparseLinear(8, 8), path)
    previous = path.read_bytes()
    result = subprocess.run([sys.executable, "-B", "-c", SAVE, path, handler], capture_output=True)
    assert path.read_bytes() == previous
    return result


@pytest.mark.slow
def test_a_full_disk(path):
    result = failing_save(path, "SIG_IGN")
    assert result.returncode == 28, result.stderr
    assert b"Nothing was replaced" in result.stdout
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_kill(path):
    result = failing_save(path, "SIG_DFL")
    assert result.returncode == -signal.SIGXFSZ, result.stderr
    assert list(path.parent.glob(".sparselayers-*.tmp")), "the process died before it wrote"
    sl.save(sl.SparseLinear(8, 8), path)
    assert list(path.parent.iterdir()) == [path]


OLD = {"weights": "the old weights", "config": "old", "sub/stale": "old", "notes": "own"}
NEW = {"weights": "the new weights", "config": "new", "sub/fresh": "new"}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def swap(folder):
    with staging_folder(folder) as stage:
        write_files(stage, NEW)
        publish_folder(stage, folder, [folder / "sub/stale"], "weights")


def clean_up(folder):
    with staging_folder(folder):
        pass


@pytest.mark.parametrize("is_killed_twice", [False, True])
@pytest.mark.slow
def test_the_next_save_finishes_or_undoes_a_swap_that_was_killed(tmp_path, is_killed_twice):
    wholes, outcomes = [OLD, NEW | {"notes": "own"}], set()
    for calls in itertools.count():
        write_files(folder := tmp_path / str(calls), OLD)
        if not is_killed(lambda: swap(folder), after=calls):
            break
        if is_killed_twice:
            is_killed(lambda: clean_up(folder), after=1)
        visible = {name: text for name, text in files_in(folder).items() if name[0] != "."}
        assert visible in wholes or "weights" not in visible
        clean_up(folder)
        outcomes.add(wholes.index(files_in(folder)))
        assert not list(folder.glob(".*"))
    assert outcomes == {0, 1}


def test_cleaning_up_spares_a_running_save_and_later_files(tmp_path):
    with staging_folder(tmp_path) as stage:
        write_files(stage, NEW)
        clean_up(tmp_path)
        assert files_in(stage) == NEW
    write_files(tmp_path, OLD)
    assert is_killed(lambda: swap(tmp_path), after=2)
    write_files(tmp_path, later := dict.fromkeys(OLD, "later"))
    clean_up(tmp_path)
    assert files_in(tmp_path) == later
