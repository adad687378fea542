import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds the public data sets, one subfolder each."""
    if not os.environ.get("UQMED_DATA"):
        pytest.skip("UQMED_DATA names no folder of real data")
    return Path(os.environ["UQMED_DATA"])
