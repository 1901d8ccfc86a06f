import pytest
import torch

torch.manual_seed(0)  # for the tensors that test modules make as they are imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
