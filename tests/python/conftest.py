import pytest
import torch


@pytest.fixture
def deterministic():
    """The policy then reads no clock, so a busy machine cannot change its choices."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
