import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lvm.nn import MLP, Context, ConvDecoder, ConvEncoder, Rescale


@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.integers(1, 3), st.booleans())
def test_convolutions_mirror_any_size_and_see_every_pixel(channels, height, width, depth, spatial):
    shape, widths = (channels, height, width), (4,) * depth
    encoder = ConvEncoder(shape, 2, widths, spatial=spatial)
    x = torch.randn(2, *shape, requires_grad=True)
    z = encoder(x)
    output = ConvDecoder(encoder.output_shape, shape, widths)(z)
    output.sum().backward()
    assert z.shape == (2, *encoder.output_shape) and output.shape == x.shape
    assert (x.grad != 0).all()


@pytest.mark.parametrize(
    "make", [lambda: MLP((1, 4, 4), [5], 2, context=3), lambda: ConvEncoder((1, 4, 4), 2, (4,), context=3)]
)
def test_a_label_acts_as_its_one_hot_vector(make):
    net, x = make(), torch.ones(3, 1, 4, 4)
    output = net(x, torch.arange(3, dtype=torch.uint8))
    torch.testing.assert_close(output, net(x, torch.eye(3)))
    assert len(output.unique(dim=0)) == 3


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (None, "got none"),
        (torch.tensor([0, 3]), "0 to 2, got 3"),
        (torch.zeros(2), "float32"),
        (torch.zeros(2, 4), "4"),
    ],
)
def test_a_wrong_context_is_named(context, message):
    with pytest.raises(ValueError, match=message):
        Context(3)(context, 2)


def test_a_wrong_input_is_named():
    with pytest.raises(ValueError, match=r"\(batch, 3, 4, 5\), got \(2, 4, 5, 3\)"):
        MLP((3, 4, 5), [], 1)(torch.zeros(2, 4, 5, 3))
    with pytest.raises(ValueError, match=r"grid \(2, 2\)"):
        ConvDecoder((1, 3, 3), (1, 8, 8))


def test_rescale_keeps_all_levels():
    levels = torch.arange(256, dtype=torch.uint8)
    unit = Rescale(256).double()(levels)
    assert unit.dtype == torch.float64
    torch.testing.assert_close(unit, torch.linspace(-1, 1, 256, dtype=torch.float64))
