"""Settings shared by the unit tests and by nbval."""

import functools
import gc
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator

# torch's threads spin while they wait for each other. On a busy machine, they then take the core from the thread that
# they are waiting for. torch reads this when it is imported, and the lessons' kernels inherit it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

from gpulab.lockstep import lockstep, obstacle
from gpulab.lockstep.warp_kernels.llvm import has_nvrtc
from gpulab.workbook.measure.machine import gpu_required

# The file in this folder makes each new process start sooner. It comes last, so that the pretended GPU's own is found.
paths = [os.environ.get("PYTHONPATH"), os.path.join(os.path.dirname(__file__), "tests", "startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ.setdefault("DGLBACKEND", "pytorch")  # or DGL writes a settings file when xdist relays its warnings
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or it compiles a trial for each set of vector instructions
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("GPULAB_WARP_DEBUG"):  # checks the bounds of every array access
    import warp

    warp.config.mode = "debug"

# GPULAB_EXAMPLES=5000 turns the quick, seeded random tests into a long, unseeded hunt.
examples = int(os.environ.get("GPULAB_EXAMPLES", "0"))
settings.register_profile(
    "gpulab",
    max_examples=examples or 60,
    derandomize=not examples,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("gpulab")


@pytest.fixture(autouse=True)
def seeded() -> None:
    """A model's initial weights must not depend on which tests ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_heap() -> None:
    """Measuring memory starts by collecting garbage. That would take a second, were all the libraries searched."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def cuda() -> torch.device:
    if not torch.cuda.is_available():
        (pytest.fail if gpu_required() else pytest.skip)("needs a CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture
def real_cuda(cuda: torch.device) -> torch.device:
    """For what `make test-pretend-gpu` cannot show."""
    if "tests.pretend_gpu" in sys.modules:
        pytest.skip("needs real hardware, and this GPU is pretended")
    return cuda


@pytest.fixture(scope="session")
def cuda_compiler() -> None:
    """Lockstep with NVIDIA's compiler, whose counts the tests expect."""
    if reason := obstacle() or (None if has_nvrtc() else "needs Warp's NVRTC"):
        (pytest.skip if sys.platform == "darwin" else pytest.fail)(reason)


@pytest.fixture(params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> torch.device:
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["cpu", "cuda", "lockstep"])
def every_build(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """Like `device`, and once more with the kernels' CUDA build on CPU tensors, checked for bounds and races."""
    if request.param == "lockstep":
        request.getfixturevalue("cuda_compiler")
        with lockstep():
            yield torch.device("cpu")
    else:
        yield request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def full_search(monkeypatch: pytest.MonkeyPatch) -> None:
    """Even a few atoms take the neighbor list's way for many, and any number of them may keep a skin."""
    monkeypatch.setattr("gpulab.layers.neighbor_list.few_atoms.FEW_ATOMS", 0)
    monkeypatch.setattr("gpulab.layers.search.devices.CpuPath.skin_pairs", 2**31)


@pytest.fixture(params=["few atoms", "full search"])
def either_search(request: pytest.FixtureRequest) -> None:
    if request.param == "full search":
        request.getfixturevalue("full_search")


@pytest.fixture
def restore_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def peers() -> None:
    """A test that names this may import the libraries of tests/peers/requirements.txt, also in its fixtures."""
    from tests.peers.view import FOLDER

    if not FOLDER.exists():
        pytest.skip("needs the peers that `make test` installs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """The fixture lasts for the session, but the peers must be out of sight between the tests that name it."""
    if "peers" not in getattr(item, "fixturenames", ()):
        return (yield)
    from tests.peers.view import peers_in_view  # not at the top: this file also serves lessons without the tests

    with peers_in_view():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    """A lesson's kernel starts here. While other workers use the other cores, more threads would only cost time."""
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(item, "cell") and "PYTEST_XDIST_WORKER" in os.environ:
            patch.setenv("OMP_NUM_THREADS", "1")
        return (yield)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Times and hardware are shown as HTML or pictures. All printed text is compared exactly."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "stderr")


def uses_cuda(item: pytest.Item) -> bool:
    """It names the fixture, or has a parameter such as "cuda" or "torch on cuda"."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    by_parameter = any(isinstance(value, str) and value.endswith("cuda") for value in parameters)
    return by_parameter or "cuda" in getattr(item, "fixturenames", ())


# What takes seconds: a new process, real data, the peers, torch's compiler, and running a lesson's cells.
SLOW_NAMES = {"run_python", "subprocess", "run_ranks", "DataLoader", "real_data", "peers", "torch.compile"}
SLOW_NAMES |= {"run_cell", "assert_slip_is_named"}


@functools.cache
def names_in(function: Callable[..., object]) -> set[str]:
    source = inspect.getsource(function)
    return {*re.findall(r"\w+", source), *re.findall(r"\w+\.\w+", source)}


def is_slow(item: pytest.Function) -> bool:
    """It uses one of those names, or is the run in lockstep of a test that also runs on the CPU."""
    in_lockstep = hasattr(item, "callspec") and item.callspec.params.get("every_build") == "lockstep"
    return in_lockstep or not SLOW_NAMES.isdisjoint([*item.fixturenames, *names_in(item.function)])


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and is_slow(item):
        item.add_marker("slow")
    if uses_cuda(item):
        item.add_marker("cuda")
    if hasattr(item, "cell"):
        item.add_marker("lesson")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda: runs on a GPU. Tests get it by using the fixture of that name.")
    config.addinivalue_line("markers", "lesson: a cell of a notebook.")
    config.addinivalue_line("markers", "slow: left out of `make test-quick`. Most get it from `is_slow`.")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A lesson's cell is tagged with what it needs."""
    if gpu_required():
        return
    for item in items:
        tags = getattr(item, "cell", {}).get("metadata", {}).get("tags", [])
        if "triton" in tags and importlib.util.find_spec("triton") is None:
            item.add_marker(pytest.mark.skip(reason="needs Triton, which exists only for Linux"))
        if "nvrtc" in tags and sys.platform == "darwin":
            item.add_marker(pytest.mark.skip(reason="needs NVIDIA's compiler, which macOS lacks"))
