import pytest

import jaxspec

QUICK = {"answer_tokens": 60, "max_length": 128, "batch_tokens": 512, "temperature": 0.3, "threads": 1}


@pytest.fixture(autouse=True)
def unremembered(monkeypatch):
    """Other tests' `--draft auto` must not find these heads."""
    from jaxspec.training import trainer

    monkeypatch.setattr(trainer, "remember_head", lambda *arguments: None)


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("trained-for"), num_hidden_layers=3, seed=7)


@pytest.fixture(scope="package")
def capture(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    return jaxspec.train_head(llama, folder, capture_only=True, samples=96, draft_layers=[1, 2, 3], **QUICK).path
