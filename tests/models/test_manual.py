"""The manual's examples, with a small folder in place of the download."""

import pytest

from jaxaclnn.demo import EXAMPLE
from tests import manual

pytestmark = pytest.mark.extended


def test_the_page_runs(folder, tmp_path):
    program = "\n".join(manual.examples(manual.ROOT / "docs/models.md"))
    manual.run([program.replace(EXAMPLE, str(folder)).replace("my-adapter", str(tmp_path / "own"))])
    assert (tmp_path / "own/adapter_config.json").exists()
