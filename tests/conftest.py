import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models only lose by threads


@pytest.fixture(scope="session")
def data_dir():
    """Local copies of the benchmarks and real traces, which the repository does not carry."""
    folder = os.environ.get("SOPHIA_DATA_DIR")
    if not folder or not (Path(folder) / "traces").is_dir():
        pytest.skip("SOPHIA_DATA_DIR does not name the benchmarks and real traces")
    return Path(folder).resolve()
