import tempfile
from pathlib import Path

import pytest

from packages.root import Root


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def root(folder):
    made = Root(folder)
    with made.holder:
        yield made
