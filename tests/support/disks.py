"""Damaged files, and disks that are really full."""

import os
import subprocess
import sys

from tests.support.tools import require, unavailable


def _flip_a_bit(path):
    content, before = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGES = {
    "altered": _flip_a_bit,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


def on_small_disk(folder, kilobytes, *arguments, environment=()):
    """Runs Python with `folder` on a disk of that size, which no other process sees."""
    unshare = [require("unshare"), "--map-root-user", "--mount"]
    folder.mkdir(exist_ok=True)
    mount = ["sh", "-c", f'mount -t tmpfs -o size={kilobytes}k small "$0" && exec "$@"', folder]
    if subprocess.run([*unshare, *mount, "true"], capture_output=True).returncode:
        unavailable("this user may not mount a file system")
    return subprocess.run(
        [*unshare, *mount, sys.executable, *arguments],
        capture_output=True,
        text=True,
        timeout=600,
        env={**os.environ, **dict(environment)},
    )
