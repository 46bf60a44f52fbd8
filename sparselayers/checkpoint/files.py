"""Read and write checkpoint files."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sparselayers.checkpoint.contents import Checkpoint
from sparselayers.checkpoint.decoding import decode, why_unreadable_version
from sparselayers.checkpoint.encoding import encode
from sparselayers.core.errors import CheckpointError

VERSION_KEY = "sparselayers_format_version"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # the two formats of torch.save
_LFS_START = b"version https://git-lfs"
# The hidden folders of a save: files being written, files being moved in, and those they replace.
_STAGED, _NEW, _OLD = ".tmp", ".new", ".old"
# On Windows a file inherits from a private folder, and would stay private after leaving it.
_PRIVATE = 0o777 if sys.platform == "win32" else 0o700
_NOT_OURS = (
    f"expected a file from sl.save, got a safetensors file without {VERSION_KEY}. Load it with the "
    "library that wrote it; sl.sparsify(model) then adopts any zeros."
)
_CANNOT_LOCK = (OSError, NotImplementedError)  # the lock is held, or the file system has none


def as_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # Path.expanduser raises for a name like "~draft"


def write(checkpoint: Checkpoint, path: str | os.PathLike[str], format: int | None) -> None:
    target = as_path(path).resolve()
    if os.fsdecode(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"expected the path of a file, got the folder {os.fspath(path)}.")
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"expected the path of an ordinary file, got {os.fspath(path)}.")
    with staging_folder(target.parent) as stage:
        write_tensors(*encode(checkpoint, format), stage / target.name)
        _make_ready(stage / target.name, target)
        os.replace(stage / target.name, target)
        _sync_folder(target.parent)


def write_tensors(tensors: dict[str, Tensor], version: int, path: Path) -> None:
    """Write what `encode` gave, or one shard of it, to a path in a staging folder."""
    path.touch()
    mode = path.stat().st_mode  # safetensors would ignore the umask
    try:
        save_file(tensors, path, metadata={"format": "pt", VERSION_KEY: str(version)})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}. Nothing was replaced.") from error
    except KeyError as error:
        raise TypeError(f"expected dtypes that safetensors can store, got {error}.") from None
    path.chmod(mode)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder on the same file system, from which a rename is atomic.

    What killed processes have left in `parent` is cleaned up first. A live one holds a file lock.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(".sparselayers-*.lock"):
        with contextlib.suppress(*_CANNOT_LOCK), FileLock(other, timeout=0):
            _clean_up(other.with_suffix(_STAGED))
    stage = parent / f".sparselayers-{secrets.token_hex(6)}{_STAGED}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_CANNOT_LOCK):  # then no other process can take it either
            stack.enter_context(FileLock(stage.with_suffix(".lock"), timeout=1))
        stack.callback(_clean_up, stage)
        stage.mkdir(_PRIVATE)
        yield stage


def _clean_up(stage: Path) -> None:
    """Leave the parent with all of its old files or all of the new ones, and no hidden copies."""
    folder, source = stage.parent, stage.with_suffix(_OLD if stage.exists() else _NEW)
    names = [] if source.is_symlink() else _files_in(source)
    if not any(os.path.lexists(folder / name) for name in names):  # else a later save is there
        # The weights are the largest file, and nothing loads without them.
        _move(sorted(names, key=lambda name: (source / name).lstat().st_size), source, folder)
    for suffix in (_OLD, _NEW, _STAGED):
        for file in stage.with_suffix(suffix).rglob("*") if sys.platform == "win32" else ():
            with contextlib.suppress(OSError):  # Windows does not delete a read-only file
                if not file.is_symlink():
                    file.chmod(stat.S_IWRITE)
        shutil.rmtree(stage.with_suffix(suffix), ignore_errors=True)
    with contextlib.suppress(OSError):  # on Windows, releasing the lock removes it
        stage.with_suffix(".lock").unlink()


def _files_in(folder: Path) -> list[Path]:
    return [file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir()]


def _move(names: Iterable[Path], source: Path, target: Path) -> None:
    for name in names:
        os.renames(source / name, target / name)


def publish_folder(stage: Path, folder: Path, obsolete: Iterable[Path], key_name: str) -> None:
    """Move the staged files into `folder` and remove the `obsolete` ones: all of that, or none.

    `stage` comes from `staging_folder(folder)`, which puts the old files back after an error. The
    file `key_name` leaves first and arrives last, so a killed process leaves no mixture that loads.
    """
    new = _files_in(stage)
    for name in new:
        _make_ready(stage / name, folder / name)
    old = [file for file in {*(folder / name for name in new), *obsolete} if os.path.lexists(file)]
    old = [file.relative_to(folder) for file in old if not file.is_dir()]
    for names in (old, new):
        names.sort(key=lambda name: name != Path(key_name))
    aside, arriving = stage.with_suffix(_OLD), stage.with_suffix(_NEW)
    aside.mkdir(_PRIVATE)
    try:
        _move(old, folder, aside)
        os.rename(stage, arriving)  # after a kill from here on, the swap is finished, not undone
        _move(reversed(new), arriving, folder)
    except BaseException:
        # The disk is asked what has moved, since Ctrl-C may come between a move and a note of it.
        if not stage.exists():
            _move([name for name in new if not (arriving / name).exists()], folder, arriving)
            os.rename(arriving, stage)
        raise
    _sync_folder(folder)


def _make_ready(staged: Path, target: Path) -> None:
    """Have the new bytes on the disk, with the permissions of the file that they replace."""
    with staged.open("rb+") as stream:
        os.fsync(stream.fileno())
    if target.is_file():
        shutil.copymode(target, staged)


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    """The checked contents of a file. Its tensors may be views of the mapped file."""
    return decode(read_tensors(path), os.fsdecode(path))


def read_tensors(path: str | os.PathLike[str], *, must_be_ours: bool = True) -> dict[str, Tensor]:
    """The tensors as they are stored, unchecked."""
    source = os.fsdecode(path)
    file = os.path.expanduser(source)
    if reason := _why_not_safetensors(file):
        raise CheckpointError(f"{source}: {reason}")
    try:
        # safetensors checks every declared size against the file's before it maps anything.
        with safe_open(file, framework="pt", device="cpu") as stream:
            if (version := (stream.metadata() or {}).get(VERSION_KEY)) is not None:
                reason = why_unreadable_version(version)
            elif must_be_ours:
                reason = _NOT_OURS
            keys = [] if reason else stream.keys()
            tensors = {key: stream.get_tensor(key) for key in keys}
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise CheckpointError(
            f"{source}: not a whole safetensors file ({cause}). "
            "If it was cut short, copy or save it again."
        ) from None
    if reason:
        raise CheckpointError(f"{source}: {reason}")
    return tensors


def _why_not_safetensors(file: str) -> str | None:
    if os.path.isdir(file):
        return "expected a file, got a folder. sl.hf.from_pretrained loads a transformers folder."
    if os.path.exists(file) and not os.path.isfile(file):
        return "expected an ordinary file, got a pipe or a device."
    try:
        with open(file, "rb") as stream:
            start = stream.read(len(_LFS_START))
    except (OSError, ValueError) as error:
        return f"cannot read the checkpoint: {getattr(error, 'strerror', None) or error}."
    if start.startswith(_PICKLE_STARTS):
        return (
            "expected a file from sl.save, got a pickle such as torch.save writes. "
            "If you trust it, use sl.load_state_dict(model, torch.load(path))."
        )
    if start == _LFS_START:
        return "this is a Git LFS pointer and not the file itself. Run `git lfs pull`."
    return None
