import re

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_the_examples_of_generate_run(capsys):
    page = (ROOT / "docs" / "generate.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "three" in capsys.readouterr().out
