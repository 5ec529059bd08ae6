import os
import signal
import subprocess

import pytest

# The suite runs in two processes; thread pools on top of that only fight for the cores.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        action="store_true",
        help="run, on a CUDA device, the tests that take the device fixture or are marked gpu",
    )


def pytest_configure(config):
    # Triton reads this as it is imported. Its interpreter runs the GPU kernels on CPU tensors.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("gpu") else "1"
    # A shell that starts the tests in the background makes them, and their children, ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not _runs_on_gpu(item)])
        items[:] = filter(_runs_on_gpu, items)


def _runs_on_gpu(item):
    return "device" in getattr(item, "fixturenames", ()) or item.get_closest_marker("gpu")


def pytest_runtest_setup(item):
    if item.config.getoption("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(f"torch {torch.__version__} finds no CUDA device")
    elif item.get_closest_marker("gpu"):
        pytest.skip("it needs a CUDA device: run make test-gpu")


@pytest.fixture(scope="session")
def device(pytestconfig):
    """The CPU in `make test`, and the GPU in `make test-gpu`."""
    return "cuda" if pytestconfig.getoption("gpu") else "cpu"


@pytest.fixture
def small_disk(tmp_path):
    """A folder that is a disk of 3 MB."""
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk]
    if os.name != "posix" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
