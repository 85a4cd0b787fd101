"""Extraction of a zipped dataset into the work directory."""

import lzma
import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path, PureWindowsPath

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.core.photo_files import is_ignored_name
from sg_retrieval.datasets.directory import create_directory_atomically

MAX_UNPACKED_BYTES = 64 * 1024**3
MAX_MEMBERS = 500_000
MAX_COMPRESSION_RATIO = 200
"""Photos hardly compress, and annotations compress about tenfold."""
RATIO_CHECK_THRESHOLD_BYTES = 256 * 1024**2

_MANUAL_EXTRACTION_ADVICE = "Extract it manually and pass the directory."
# zipfile propagates its decompressors' exceptions, and raises RuntimeError for a password.
_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
_UTF8_FLAG = 0x800
_UNIX_SYSTEM = 3


def extract_archive(path: Path, work_directory: Path) -> Path:
    """Return the directory with the archive's files. Archives with equal contents are extracted once."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            _check_size(path, members)
            key = compute_digest([(member.filename, member.file_size, member.CRC) for member in members])
            return create_directory_atomically(
                work_directory / "unpacked" / key, partial(_extract_members, path, archive)
            )
    except InputError:
        raise
    except _ARCHIVE_ERRORS as error:
        raise InputError(
            f"{path}: cannot be extracted ({error}). Download it again. Or: {_MANUAL_EXTRACTION_ADVICE}"
        ) from error


def _check_size(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS:
        raise InputError(
            f"{path}: holds {len(members):,} files, and the limit is {MAX_MEMBERS:,}. "
            + _MANUAL_EXTRACTION_ADVICE
        )
    # zipfile never reads past a member's declared size, so these sizes can be trusted.
    size = sum(member.file_size for member in members)
    ratio_limit = max(RATIO_CHECK_THRESHOLD_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    if size > (limit := min(MAX_UNPACKED_BYTES, ratio_limit)):
        raise InputError(
            f"{path}: would expand to {size:,} bytes, and the limit for an archive of its size is {limit:,}. "
            + _MANUAL_EXTRACTION_ADVICE
        )


def _extract_members(path: Path, archive: zipfile.ZipFile, output_directory: Path) -> None:
    targets: dict[Path, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        # A Windows path splits at both kinds of slash and exposes a drive letter.
        name = PureWindowsPath(_decode_member_name(member))
        if name.root or name.drive or ".." in name.parts:
            raise InputError(f'{path}: "{member.filename}" points outside the archive. Recreate the archive.')
        if member.filename.endswith(("/", "\\")) or any(map(is_ignored_name, name.parts)):
            continue
        if targets.setdefault(output_directory.joinpath(*name.parts), member).CRC != member.CRC:
            raise InputError(f'{path}: holds two different files named "{name.as_posix()}". Remove one.')
    required_bytes = sum(member.file_size for member in targets.values())
    if required_bytes > (free_bytes := shutil.disk_usage(output_directory).free):
        raise InputError(
            f"{path}: needs {required_bytes:,} bytes, and {output_directory.parent} has {free_bytes:,} free. "
            "Free some disk space."
        )
    for target, member in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    # macOS and Linux write UTF-8 names without setting the flag.
    if member.create_system == _UNIX_SYSTEM and not member.flag_bits & _UTF8_FLAG:
        return member.orig_filename.encode("cp437").decode(errors="replace")
    return member.filename
