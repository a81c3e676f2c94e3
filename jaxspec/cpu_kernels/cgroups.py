"""The limits that Linux's control groups set on this process."""

import contextlib
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def limits(controller: str, *files: str) -> list[list[int]]:
    """The numbers in these files, for our group and each above it that sets a limit. Version 2's controller is ""."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    groups = [path for _, names, path in (line.split(":", 2) for line in lines) if controller in names.split(",")]
    own, found = Path(groups[0].lstrip("/") if groups else ""), []
    for group in (own, *own.parents):
        with contextlib.suppress(OSError, ValueError):
            found.append(
                [int(word) for name in files for word in (_ROOT / controller / group / name).read_text().split()]
            )
    return found
