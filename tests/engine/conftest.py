import pytest

import jaxspec
from tests.support.checkpoints import write_first_layer
from tests.support.drafters import Rehearsal


@pytest.fixture(scope="session")
def plain(tiny_model):
    return jaxspec.load(tiny_model, "none")


@pytest.fixture(scope="session")
def rehearsal(plain):
    return Rehearsal(plain)


@pytest.fixture(scope="session")
def small_model(tiny_model, tmp_path_factory):
    """The tiny model's first layer alone: a drafter that is often right and often wrong."""
    return write_first_layer(tiny_model, tmp_path_factory.mktemp("first-layer"))


@pytest.fixture(scope="session")
def combined(plain, small_model):
    return plain.with_draft(["ngram", small_model], 4)
