import pytest
import torch
from hypothesis import settings
from tiny import tiny_pair

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models lose more to threads than they gain


@pytest.fixture(scope="session")
def pair():
    """Shared, so tests must not change it."""
    return tiny_pair()
