import os
from pathlib import Path

import pytest

from uqmed.errors import InputError
from uqmed.io import tree


@pytest.fixture(autouse=True)
def _within_its_own_folder(tmp_path, monkeypatch):
    """A damaged path can name any folder, such as the root, and a search would go through all of it."""
    walk = tree._walk

    def confined(folder, *arguments):
        if not Path(os.path.realpath(folder)).is_relative_to(tmp_path.resolve()):
            raise InputError("The folder is not this test's.")
        return walk(folder, *arguments)

    monkeypatch.setattr(tree, "_walk", confined)
