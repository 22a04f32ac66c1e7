import pytest

from tests.models.latent_prompt.tiny import save_models


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("frozen"))
