import gc
import os
import re
import shutil
import signal
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support import cores
from tests.support.checkpoints import write_checkpoint

# Folders of few, long tests. They start first, so that the workers end on short ones and finish together.
LONG_FIRST = ("tests/training/", "tests/release/", "tests/examples/", "tests/devices/", "tests/serving/")


def temporary_folder(config):
    folder = tempfile.mkdtemp(prefix="jaxspec-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    return folder


def pytest_configure(config):
    """Each process has a JAXSPEC_HOME of its own. Compiled programs are shared, through JAXSPEC_TEST_HOME."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would ignore Ctrl-C.
    gc.set_threshold(1_000_000)  # As jaxspec's commands do. Each full collection walks all of torch and JAX.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Source lines for each op slow the lowering.
    # XLA divides a program among LLVM modules for many cores to compile. One core is quicker with the same code whole.
    os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}".strip()
    if os.environ.get("JAXSPEC_TEST_QUICK_COMPILE"):
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # LLVM's optimiser takes two thirds of a compile.
        if version("jaxlib").startswith("0.10."):  # Other releases may abort on this flag.
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    if not os.environ.get("JAXSPEC_TEST_HOME"):
        os.environ["JAXSPEC_TEST_HOME"] = temporary_folder(config)  # The workers inherit it.
    compiled = Path(os.environ["JAXSPEC_TEST_HOME"]).resolve() / "compiled"
    compiled.mkdir(mode=0o700, parents=True, exist_ok=True)
    config.jaxspec_home = Path(temporary_folder(config))
    (config.jaxspec_home / "compiled").symlink_to(compiled)
    os.environ["JAXSPEC_HOME"] = str(config.jaxspec_home)
    if worker := getattr(config, "workerinput", None):
        cores.pin_worker(int(worker["workerid"].removeprefix("gw")) % worker["workercount"], worker["workercount"])


def names_an_absent_instruction_set(line, items):
    """A processor has no cases for a set that it lacks."""
    backend = re.search(r"\[native-avx\w+-", line)
    return backend and not any(backend[0] in item.nodeid for item in items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONG_FIRST))
    for line in Path(__file__).with_name("slow_cases.txt").read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        pattern = re.compile(re.escape(f"tests/{line}").replace(r"\*", ".*"))
        slow = [item for item in items if pattern.fullmatch(item.nodeid)]
        for item in slow:
            item.add_marker(pytest.mark.oracle)
        if not slow and not names_an_absent_instruction_set(line, items) and config.args == config.getini("testpaths"):
            warnings.warn(f"slow_cases.txt names no test in: {line}", stacklevel=1)


@pytest.fixture(autouse=True)
def forget_costs_and_heads(pytestconfig):
    """What one test measured or trained must not steer another's `--draft auto`."""
    yield
    for name in ("costs", "heads", "prefixes"):
        shutil.rmtree(pytestconfig.jaxspec_home / name, ignore_errors=True)


@pytest.fixture(scope="module")
def llvms_optimiser():
    """For tests that spend their time running programs, and not compiling them."""
    import jax

    is_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", is_disabled)


@pytest.fixture
def every_core():
    """For tests whose threads must really run at once: a worker is otherwise pinned to its share of the cores."""
    with cores.unpinned():
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
