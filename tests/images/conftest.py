import functools

import pytest

from tests.support.vision import write_vision_model


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: write_vision_model(tmp_path_factory.mktemp(kind), kind))
