"""The limits that Linux's control groups, of version 1 or 2, put on this process. With none, a limit is infinite."""

import math
from pathlib import Path, PurePosixPath

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def text_of(path: Path) -> str:
    """Empty where the system has no such file, or hides it."""
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""


def groups_of(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, whose limits hold too.

    A container may see its own group at the top, under the host's name for it. Then only the top folder exists.
    """
    folders = []
    for line in text_of(MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 has one tree for all, and names none
            group = PurePosixPath(name.lstrip("/"))
            folders += [MOUNT / controllers / each for each in (group, *group.parents)]
    return folders


def numbers_in(folder: Path, *names: str) -> list[int]:
    """Of those files that exist. Where there is no limit they say "max" or -1, which is left out."""
    return [int(word) for name in names for word in text_of(folder / name).split() if word.isdecimal()]


def memory_limit() -> float:
    """In bytes."""
    limits = [numbers_in(folder, "memory.max", "memory.limit_in_bytes") for folder in groups_of("memory")]
    return min((numbers[0] for numbers in limits if numbers), default=math.inf)


def cpu_quota() -> float:
    """In cores: the time that may be used in each period, over the period's length."""
    limits = [numbers_in(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in groups_of("cpu")]
    return min((numbers[0] / numbers[1] for numbers in limits if len(numbers) == 2), default=math.inf)
