"""What a real device would need, as far as it shows without one."""

import pytest
import torch

from lvm.batching import for_model
from lvm.precision import full_precision
from lvm.training.options import make_optimizer
from lvm.training.stepper import skips_on_device

CUDA = torch.device("cuda")
KERNELS = [torch.backends.cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]


def precisions():
    return [kernel.fp32_precision for kernel in KERNELS]


@pytest.fixture
def switches():
    before = precisions()
    yield
    torch.set_float32_matmul_precision("highest")
    for kernel, value in zip(KERNELS, before, strict=True):
        kernel.fp32_precision = value


@pytest.mark.parametrize("asked", ["highest", "high", "medium"])
def test_full_precision_turns_off_all_tf32_and_leaves_the_old_switches_readable(switches, asked):
    torch.set_float32_matmul_precision(asked)
    before = precisions()
    with full_precision(CUDA):
        assert precisions() == ["ieee"] * 3
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
    assert precisions() == before
    assert torch.get_float32_matmul_precision() == asked
    assert torch.backends.cudnn.allow_tf32


def test_full_precision_follows_the_new_switches_too(switches):
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    before = precisions()
    with full_precision(CUDA):
        assert precisions() == ["ieee"] * 3
    assert precisions() == before


def test_float64_data_reaches_mps_as_float32(monkeypatch):
    sent = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: sent.append((device.type, tensor.dtype)))
    for device in ("mps", "cuda"):
        for_model(torch.nn.Identity(), (torch.zeros(2, dtype=torch.float64), None), torch.device(device))
    assert sent == [("mps", torch.float32), ("cuda", torch.float64)]


def test_the_state_of_a_given_optimizer_follows_the_model():
    model = torch.nn.Linear(2, 2, device="meta")
    optimizer = torch.optim.Adagrad(model.parameters())
    optimizer.state[model.weight]["sum"] = torch.zeros(2, 2)  # as if made before the model moved
    assert make_optimizer(model, optimizer, None).state[model.weight]["sum"].is_meta


@pytest.mark.parametrize(("kind", "skips"), [("Adam", True), ("AdamW", True), ("SGD", False)])
def test_only_adam_is_trusted_to_skip_a_step_by_itself(kind, skips):
    optimizer = getattr(torch.optim, kind)(torch.nn.Linear(2, 2).parameters(), fused=True)
    assert skips_on_device(optimizer, CUDA) == skips
