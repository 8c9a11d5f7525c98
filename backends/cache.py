"""The disk cache of machine code. It is disposable: an entry that is missing or damaged is a miss."""

from __future__ import annotations

import atexit
import contextlib
import functools
import grp
import hashlib
import os
import pwd
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

MOST_BYTES = 1 << 30
_DIGEST_SIZE = 32


def folder() -> Path:
    if chosen := os.environ.get("FUSEE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "fusee"


def key_of(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def find(name: str) -> tuple[Path, bytes] | None:
    """An entry's file and contents. The file is the contents and then their digest."""
    spare = [_spare_folder()] if _spare_folder.cache_info().currsize else []
    for place in filter(_is_ours, [folder(), *spare]):
        if (contents := _read(place / name)) is not None:
            return place / name, contents
    return None


def fetch(name: str, make: Callable[[], bytes]) -> tuple[Path, bytes]:
    """The same, made first if need be."""
    if found := find(name):
        return found
    contents = make()
    if _is_ours(folder()):
        with contextlib.suppress(OSError):  # read-only or full
            return _write(folder() / name, contents), contents
    return _write(_spare_folder() / name, contents), contents


def answer(command: Sequence[str], ask: Callable[[], str]) -> str:
    """What a tool says about itself, kept for as long as the programs in `command` stay the same files."""
    programs = [os.path.realpath(path) for word in command if (path := shutil.which(word))]
    stamps = [f"{path} {os.stat(path).st_size} {os.stat(path).st_mtime_ns}" for path in programs]
    return fetch(f"fusee-{key_of(*command, *stamps)}.txt", lambda: ask().encode())[1].decode()


def clear() -> None:
    for entry in _entries(folder()):
        with contextlib.suppress(OSError):
            os.unlink(entry)


def size() -> int:
    return sum(entry.stat().st_size for entry in _entries(folder()))


def _is_ours(place: Path) -> bool:
    """Whether the folder exists and nobody else can put code in it."""
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = place.stat()
    except OSError:
        return False
    is_shared = status.st_mode & 0o002 or (status.st_mode & 0o020 and not _is_private_group(status.st_gid))
    return status.st_uid in (os.geteuid(), 0) and not is_shared


@functools.cache
def _is_private_group(number: int) -> bool:
    """Many systems give each user a group, and make new folders writable by it."""
    try:
        group = grp.getgrgid(number)
        return group.gr_name == pwd.getpwuid(os.geteuid()).pw_name and set(group.gr_mem) <= {group.gr_name}
    except KeyError:
        return False


@functools.cache
def _spare_folder() -> Path:
    place, owner = Path(tempfile.mkdtemp(prefix="fusee-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(place, ignore_errors=True) if os.getpid() == owner else None)
    return place


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    contents = stored[:-_DIGEST_SIZE]
    if _digest(path, contents) != stored[-_DIGEST_SIZE:]:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return contents


def _digest(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def _write(path: Path, contents: bytes) -> Path:
    handle, partial = tempfile.mkstemp(prefix="fusee-", suffix=".partial", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(contents + _digest(path, contents))
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise
    if int(hashlib.sha256(contents).hexdigest(), 16) % 32 == 0 or len(contents) > MOST_BYTES // 256:
        _prune(path)  # now and then, since it reads the whole folder
    return path


def _entries(place: Path) -> list[os.DirEntry[str]]:
    """Only our own files: the folder may be one that the user keeps other things in."""
    try:
        return [entry for entry in os.scandir(place) if entry.name.startswith("fusee-") and entry.is_file()]
    except OSError:
        return []


def _prune(newest: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be pruning too
        total = 0
        for entry in sorted(_entries(newest.parent), key=lambda each: -each.stat().st_mtime):
            total += entry.stat().st_size
            if total > MOST_BYTES and entry.name != newest.name:
                os.unlink(entry)
