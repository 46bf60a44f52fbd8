"""Read and write checkpoint files."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sparselayers.checkpoint.contents import Checkpoint
from sparselayers.checkpoint.encoding import VERSION, decode, encode, why_unreadable_version
from sparselayers.core.errors import CheckpointError

VERSION_KEY = "sparselayers_format_version"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # the two formats of torch.save
_LFS_START = b"version https://git-lfs"


def as_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # Path.expanduser raises for a name like "~draft"


def write(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    target = as_path(path).resolve()
    if os.fsdecode(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"expected the path of a file, got the folder {os.fspath(path)}.")
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"expected the path of an ordinary file, got {os.fspath(path)}.")
    with staging_folder(target.parent) as stage:
        write_new(checkpoint, stage / target.name)
        publish(stage / target.name, target)


def write_new(checkpoint: Checkpoint, path: Path) -> None:
    """Write straight to `path`, which is for `publish` to put in its place."""
    tensors = encode(checkpoint)
    path.touch()
    mode = path.stat().st_mode  # safetensors would ignore the umask
    try:
        save_file(tensors, path, metadata={"format": "pt", VERSION_KEY: str(VERSION)})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}. Nothing was replaced.") from error
    except KeyError as error:
        raise TypeError(f"expected dtypes that safetensors can store, got {error}.") from None
    path.chmod(mode)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder on the same file system, from which a rename is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sparselayers-", suffix=".tmp", dir=parent) as stage:
        yield Path(stage)


def publish(staged: Path, target: Path) -> None:
    """Replace `target` in one step, once the new bytes are on the disk."""
    with staged.open("rb+") as stream:
        os.fsync(stream.fileno())
    if target.is_file():
        shutil.copymode(target, staged)
    os.replace(staged, target)
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    """The checked contents of a file. Its tensors may be views of the mapped file."""
    source = os.fsdecode(path)
    file = os.path.expanduser(source)
    if reason := _why_not_safetensors(file):
        raise CheckpointError(f"{source}: {reason}")
    try:
        # safetensors checks every declared size against the file's before it maps anything.
        with safe_open(file, framework="pt", device="cpu") as stream:
            reason = _why_not_ours(stream.metadata() or {})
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
    return decode(tensors, source)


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
            "If you trust it, use model.load_state_dict(torch.load(path))."
        )
    if start == _LFS_START:
        return "this is a Git LFS pointer and not the file itself. Run `git lfs pull`."
    return None


def _why_not_ours(metadata: dict[str, str]) -> str | None:
    if VERSION_KEY not in metadata:
        return (
            f"expected a file from sl.save, got a safetensors file without {VERSION_KEY}. Load it "
            "with the library that wrote it; sl.sparsify(model) then adopts any zeros."
        )
    return why_unreadable_version(metadata[VERSION_KEY])
