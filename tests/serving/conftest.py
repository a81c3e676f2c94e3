import pytest

from tests.support.checkpoints import write_first_layer
from tests.support.servers import serving


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    drafter = write_first_layer(tiny_model, tmp_path_factory.mktemp("first-layer"))
    flags = ["--draft", "ngram", "--draft", drafter, "--draft-tokens", 3, "--parallel", 9, "--queue", 7, "--threads", 1]
    with serving(tiny_model, *flags, "--api-key", "secret") as running:
        yield running
        assert "Traceback" not in running.log
