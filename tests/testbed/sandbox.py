"""Runs a command as root in namespaces and cgroups of its own, where a real node can do the machine no harm.

    python -m tests.testbed.sandbox COMMAND...

Nothing can be reached from inside, so all that the tests need is fetched first. When the command ends, so does
every process that it started.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from labctl.kube.share import MOUNT
from labctl.system import programs
from tests.testbed import node

_CGROUPS = Path("/sys/fs/cgroup")
# The kubelet sets these for the whole machine. It is shown files that hold its values already.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
# On a busy machine a cgroup gets the CPU time of one process, 1024 shares. This one holds a whole cluster.
_CPU_SHARES = 8 * 1024
_SET_UP = """
set -e
mount --make-rshared /
for folder in run var/lib var/log; do mkdir -p "$SCRATCH/$folder"; mount --bind "$SCRATCH/$folder" "/$folder"; done
umount --recursive /sys/fs/cgroup
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
{mounts}
hostname node
ip link set lo up
ip link add cni0 type bridge
ip address add {address}/24 dev cni0
ip link set cni0 up
ip route add default dev cni0
"$@"
"""


def hierarchies():
    """Each cgroup v1 hierarchy's controllers, and this process's folder in it."""
    lines = re.findall(r"^\d+:([^:]+):/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return {names: _CGROUPS / names.removeprefix("name=") / path for names, path in lines}


def main():
    missing = [name for name in ("containerd", "runc", "iptables", "ip", "unshare") if not shutil.which(name)]
    if os.geteuid() or missing or not hierarchies():
        sys.exit("This needs root, cgroup v1, and Debian's containerd, runc, containernetworking-plugins and iptables")
    if programs.cache_folder().is_relative_to(MOUNT):  # Pods are lent the cache, and the share would hide it there.
        os.environ["LABCTL_CACHE"] = str(Path(tempfile.gettempdir(), "labctl-test-cache"))
    node.fetch_all(for_slow_tests="not slow" not in sys.argv)
    groups = {names: folder / f"labctl-test-{os.getpid()}" for names, folder in hierarchies().items()}
    with tempfile.TemporaryDirectory(prefix="labctl-node-") as scratch:
        mounts = []
        for names, group in groups.items():
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems") if names == "cpuset" else ():
                (group / name).write_text((group.parent / name).read_text())
            if "cpu" in names.split(","):
                (group / "cpu.shares").write_text(str(_CPU_SHARES))
            place, options = _CGROUPS / names.removeprefix("name="), names.replace("name=", "none,name=")
            mounts.append(f"mkdir {place}; mount -t cgroup -o {options} cgroup {place}")
        for name, value in _SYSCTLS.items():
            (file := Path(scratch, name.replace("/", "."))).write_text(f"{value}\n")
            mounts.append(f"mount --bind {file} /proc/sys/{name}")

        def join_groups():
            for group in groups.values():
                (group / "cgroup.procs").write_text(str(os.getpid()))

        script = _SET_UP.format(mounts="\n".join(mounts), address=node.ADDRESS)
        command = ["unshare", "-nmpuiCf", "--kill-child", "--mount-proc", "sh", "-c", script, "sh", *sys.argv[1:]]
        environment = os.environ | {"SCRATCH": scratch, "LABCTL_TEST_SANDBOX": "1", "HF_HUB_OFFLINE": "1"}
        try:
            sys.exit(subprocess.run(command, env=environment, preexec_fn=join_groups).returncode)
        finally:
            subprocess.run(["find", *groups.values(), "-depth", "-type", "d", "-delete"])


if __name__ == "__main__":
    main()
