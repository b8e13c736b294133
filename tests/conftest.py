import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "lvm", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("lvm")
torch.set_num_threads(1)  # the suite runs one process on each core


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
