"""Joining a Ray cluster, or starting a private one that talks to nothing but this machine."""

import contextlib
import importlib
import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from replaykit._optional import require

LOCAL = "local"

# No public call does what these two private modules are used for, so pyproject.toml caps Ray.
_CONSTANTS = "ray._private.ray_constants"
_TOKENS = "ray._private.authentication.authentication_token_setup"

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # even "disabled" can be reported
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, not the route to a public address
}


@contextlib.contextmanager
def connect(address: str = LOCAL, *, cpus: int = 0) -> Iterator[None]:
    """Be connected to Ray inside the block; a connection that exists already is used as it is.

    `address` is "auto", "HOST:PORT", "ray://HOST:PORT", or "local" for a new Ray that offers at
    least `cpus` CPUs, sends nothing off this machine, and ends with the block.
    """
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray installs its own
            usual = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGTERM, usual)
        if address == LOCAL:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="replaykit-ray-"))
            # Ray reads its variable for this on import, which has happened.
            constants = require(_CONSTANTS, "ray")
            stack.enter_context(mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False))
            stack.callback(ray.shutdown)
            _start(ray, Path(home), cpus)
        else:
            stack.callback(ray.shutdown)
            _join(ray, address)
        yield


def get(references: Any) -> Any:
    """`ray.get`, raising what the remote code raised rather than its traceback as a message."""
    ray = require("ray", "ray")
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _start(ray: Any, home: Path, cpus: int) -> None:
    # Ray asks three cloud providers' metadata services where it is, unless its home says so.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Its access token stays in the real home, where workers and later starts look for it.
    with contextlib.suppress(ModuleNotFoundError):  # older releases have no tokens
        importlib.import_module(_TOKENS).ensure_token_if_auth_enabled()
    with contextlib.suppress(OSError):
        (home / ".ray").symlink_to(Path.home() / ".ray", target_is_directory=True)
    variable = "USERPROFILE" if os.name == "nt" else "HOME"
    for_workers = {variable: str(Path.home())}
    for_ray = {variable: str(home), "PYTHONUSERBASE": site.getuserbase()}
    with mock.patch.dict(os.environ, _PRIVATE | for_ray):
        ray.init(
            LOCAL,
            num_cpus=max(cpus, os.cpu_count() or 1),
            resources={"TPU": 0},  # describing a TPU takes a metadata request too
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": for_workers},
        )


def _join(ray: Any, address: str) -> None:
    try:
        if address != "auto":  # Ray would retry a mistyped address for minutes
            url = urlsplit(address if "://" in address else f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError("an address is local, auto, HOST:PORT or ray://HOST:PORT")
            socket.create_connection((url.hostname, url.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise ConnectionError(f"cannot join Ray at {address!r}: {error}") from None
