"""How many cores this process can really use, which in a container is not how many it sees."""

import math
import os
from collections.abc import Iterator

from orchestrator.slots.kernel_files import read_or_empty


def usable_cores() -> int:
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas()])


def cgroup_quotas(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> Iterator[int]:
    """The CPU quota, in cores, of each control group that this process is under."""
    for line in read_or_empty(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            root, names = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = f"{mount}/{controllers}", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts) + 1):
            fields = " ".join(
                read_or_empty(os.path.join(root, *parts[:depth], name)) for name in names
            ).split()
            # No quota is written as "max" or -1.
            if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
                yield math.ceil(int(fields[0]) / int(fields[1]))
