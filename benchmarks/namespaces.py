"""Two Ray nodes on one Linux machine, joined by a cable and by nothing else.

Each has its own network, processes, host name and shared memory. Neither has a route out, and Ray
is set up so that it does not look for one.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

IPS = {"head": "10.77.0.1", "worker": "10.77.0.2"}
ADDRESS = f"{IPS['head']}:6379"

_UNSHARE = "unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"
_INSIDE = "REPLAYKIT_NODES"
_OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray seeks its address by the route to the world
}


def enter(module: str) -> None:
    """Run `module` again as the head node and exit, unless this is that run."""
    if os.environ.get(_INSIDE):
        return _set_up("head")
    with tempfile.TemporaryDirectory(prefix="nodes-") as home:
        # Ray asks cloud metadata services where it is, unless its home says so.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        hosts = {"localhost": "127.0.0.1", **IPS}
        Path(home, "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        variables = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        variables |= _OFFLINE | {_INSIDE: "1", "HOME": home, "RAY_TMPDIR": home, "TMPDIR": home}
        as_root = ["--map-root-user"] if os.getuid() else []
        command = [*_UNSHARE, *as_root, sys.executable, "-m", module, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=variables).returncode)


@contextlib.contextmanager
def cluster() -> Iterator["Worker"]:
    """Start Ray here and on the worker, with one CPU each. It ends with the namespace."""
    _run(f"ip link add name switch type bridge; ip addr add {IPS['head']}/24 dev switch")
    _run("ip link set switch up")
    subprocess.run([sys.executable, "-m", __name__, "head"], check=True, stdout=subprocess.DEVNULL)
    worker = Worker()
    worker.start()
    try:
        yield worker
    finally:
        worker.cut_power()


class Worker:
    """The second node."""

    def start(self) -> None:
        self._node = subprocess.Popen(
            [*_UNSHARE, sys.executable, "-m", __name__, "worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._await("unshared")
        peer = f"name eth0 address 02:00:00:00:00:02 netns {self._node.pid}"
        _run(f"ip link add name cable type veth peer {peer}; ip link set cable master switch up")
        print(file=self._node.stdin, flush=True)
        self._await("started")

    def cut_power(self) -> None:
        """Pull the cable first, so that the head is told nothing, as when a machine fails."""
        if self._node.poll() is None:
            _run("ip link delete cable")
            self._node.kill()
            self._node.wait()

    def actors(self, name: str) -> int:
        """How many Ray actors of the class `name` run here."""
        count = 0
        for process in psutil.Process(self._node.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                count += " ".join(process.cmdline()).startswith(f"ray::{name}")
        return count

    def _await(self, word: str) -> None:
        assert self._node.stdout
        if not any(line.strip() == word for line in self._node.stdout):
            raise ChildProcessError("the worker node did not start")


def seconds_until(condition: Callable[[], object], limit: float = 600) -> float:
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > limit:
            raise TimeoutError(f"waited {limit} s")
        time.sleep(0.1)
    return time.monotonic() - start


def tries_to_leave() -> int:
    """How often this node has sought a route to an IPv4 address beyond the two."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def _run(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def _set_up(name: str) -> None:
    socket.sethostname(name)
    _run('for name in hosts resolv.conf; do mount --bind "$HOME/$name" /etc/$name; done')
    _run("mount -t tmpfs tmpfs /dev/shm; ip link set lo up")


def _start_ray(name: str) -> None:
    from ray._private import ray_constants, services
    from ray.scripts.scripts import cli

    # This one process needs Ray's setting for clusters, so it is told its address instead.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda *_: IPS[name]
    role = ["--head", "--include-dashboard=false"] if name == "head" else [f"--address={ADDRESS}"]
    sizes = ["--num-cpus=1", '--resources={"TPU": 0}', "--object-store-memory=200000000"]
    if name == "head" and "get-auth-token" in cli.commands:  # the nodes share their scratch home
        cli(["get-auth-token", "--generate"], standalone_mode=False)
    cli(["start", *role, *sizes, f"--node-ip-address={IPS[name]}"], standalone_mode=False)


if __name__ == "__main__":
    if sys.argv[1] == "head":
        _start_ray("head")
    else:
        _set_up("worker")
        print("unshared", flush=True)
        input()
        _run(f"ip addr add {IPS['worker']}/24 dev eth0; ip link set eth0 up")
        _start_ray("worker")
        print("started", flush=True)
        while True:  # as the node's first process, it reaps the others
            os.wait()
