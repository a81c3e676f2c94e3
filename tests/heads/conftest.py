import pytest

import jaxspec
from tests.support.checkpoints import write_checkpoint
from tests.support.heads import write_eagle3


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Deep enough for the default layer ids, 2, 4 and 5, to differ from their neighbours."""
    return write_checkpoint(tmp_path_factory.mktemp("deep-llama"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def exact(llama):
    return jaxspec.load(llama, "none", draft_precision="exact", kv_type="f32")


@pytest.fixture(scope="session")
def usual_head(llama, tmp_path_factory):
    """Its folder, and speculators' module."""
    folder = tmp_path_factory.mktemp("usual-head")
    return folder, write_eagle3(folder, llama, [2, 4, 5])
