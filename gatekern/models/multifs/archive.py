"""A `torch.save` file that replaces the old one only when whole, and is checked when read."""

import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.serialization import config

from ...nn._common import Device

File = str | os.PathLike[str] | IO[bytes]
_DIRECTORY = 0x10  # the attribute for which torch.load leaves a member's tensor unfilled


def _dump(contents: object, stream: IO[bytes]) -> None:
    try:
        with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
            torch.save(contents, stream)
    except RuntimeError as error:  # closing the archive hides a full disk behind an assertion
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def write(contents: object, file: File) -> None:
    if not isinstance(file, (str, os.PathLike)):
        return _dump(contents, file)
    if os.path.exists(file) and not (os.path.isfile(file) and os.access(file, os.W_OK)):
        with open(file, "wb") as stream:  # a pipe or a device, or else this raises
            return _dump(contents, stream)
    path = Path(file).resolve()
    partial = path.with_name(f".gatekern-{uuid.uuid4().hex}.tmp")
    try:
        with partial.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, partial)
            _dump(contents, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _verify(stream: IO[bytes]) -> None:
    """torch.load checks no CRC."""
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        damaged = next((m.filename for m in members if m.external_attr & _DIRECTORY), None)
        if any(m.CRC for m in members):  # all are 0 after set_crc32_options(False)
            damaged = damaged or archive.testzip()
        if damaged:
            raise ValueError(f"its part {damaged} is damaged")


def name(file: File) -> str:
    return os.fspath(file) if isinstance(file, os.PathLike) else str(getattr(file, "name", file))


def read(file: File, map_location: Device) -> Any:
    if isinstance(file, (str, os.PathLike)):
        with open(file, "rb") as stream:
            return read(stream, map_location)
    try:
        start = file.tell()
        _verify(file)
        file.seek(start)
        return torch.load(file, map_location=map_location, weights_only=True, mmap=False)
    except Exception as error:  # damage surfaces as nearly any type
        cause = "it is cut short, damaged or of another kind"
        cause = cause if isinstance(error, zipfile.BadZipFile) else repr(error)
        raise ValueError(f"{name(file)} is not a readable compact model: {cause}") from error
