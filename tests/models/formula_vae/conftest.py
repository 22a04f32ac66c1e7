import functools

import pytest

from lit_optim.models.formula_vae import batches

element_table = functools.cache(batches.element_table)


@pytest.fixture(autouse=True)
def one_element_table(monkeypatch):
    """Each test has its own cache folder, and would build the table anew."""
    monkeypatch.setattr(batches, "element_table", element_table)
