import os
import shutil
import signal
import tempfile

import pytest

from tests.support.checkpoints import write_checkpoint


def pytest_configure(config):
    """Tests share compiled programs with each other, and never with the user's own cache."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would ignore Ctrl-C.
    home = os.environ.get("JAXSPEC_TEST_HOME")
    if not home:
        home = tempfile.mkdtemp(prefix="jaxspec-tests-")
        config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ["JAXSPEC_HOME"] = home


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
