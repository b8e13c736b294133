import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lvm
from lvm.nn import MLP, Context, ConvDecoder, ConvEncoder, Rescale
from lvm.nn.conv import output_size

SIDES = st.lists(st.integers(1, 13), min_size=1, max_size=3)
BERNOULLI = lvm.likelihoods.Bernoulli()


@given(st.integers(1, 3), SIDES, st.integers(1, 3), st.booleans())
def test_convolutions_mirror_any_size_and_see_every_pixel(channels, sides, depth, spatial):
    shape, widths = (channels, *sides), (4,) * depth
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


@given(SIDES, st.lists(st.integers(1, 13), min_size=3, max_size=3), st.integers(1, 3))
def test_another_size_gives_what_networks_built_for_it_give(built, other, depth):
    size = other[: len(built)]

    def pair(sides):
        encoder = ConvEncoder((2, *sides), 3, (4,) * depth, spatial=True, context=2)
        return torch.nn.ModuleList([encoder, ConvDecoder(encoder.output_shape, (2, *sides), (4,) * depth, context=2)])

    (encoder, decoder), expected = nets = pair(built), pair(size)
    for parameter in expected.parameters():
        parameter.data.normal_(std=0.2)
    nets[0].load_state_dict(expected.state_dict())
    x, y = torch.randn(2, 2, *size), torch.arange(2)
    z = encoder(x, y)
    torch.testing.assert_close(z, expected[0](x, y))
    torch.testing.assert_close(decoder(z, y, size=size), expected[1](z, y))


def test_a_wrapped_decoder_is_told_its_size():
    decoder, z = lvm.Decoder(ConvDecoder((2, 7), (1, 28)), lvm.likelihoods.Bernoulli()), torch.zeros(3, 2, 10)
    with output_size(decoder, (37,)):
        assert decoder(z).sample().shape == (3, 1, 37)
    assert decoder(z).sample().shape == (3, 1, 40)
    with pytest.raises(ValueError, match=r"reach \(36,\) from a grid \(9,\)"):
        decoder.net(z, size=(36,))
    with pytest.raises(ValueError, match="expects input shaped"):
        ConvEncoder((1, 28), 2)(torch.zeros(3, 1, 40))


def test_a_sequence_of_networks_starts_at_the_mean_only_if_the_last_can():
    last, mean = MLP(4, [], 3), torch.tensor([0.2, 0.5, 0.9])
    decoder = lvm.Decoder(torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Threshold(1e9, 0), last), BERNOULLI)
    decoder.start_at(mean)
    assert torch.allclose(decoder(torch.randn(1, 2)).mean[0], mean)
    with pytest.raises(ValueError, match="start_at needs a network with set_output_bias"):
        lvm.Decoder(torch.nn.Sequential(last, torch.nn.Tanh()), BERNOULLI).start_at(mean)


@pytest.mark.parametrize("channels", [8, (4, 0)])
def test_widths_are_a_sequence_of_counts(channels):
    for network in (lambda: ConvEncoder((1, 8, 8), 2, channels), lambda: ConvDecoder(2, (1, 8, 8), channels)):
        with pytest.raises(ValueError, match="in a sequence, and each must be at least 1"):
            network()


@pytest.mark.parametrize("shape", [(2, 9), (2, 4, 5, 6)])
def test_signals_and_volumes_start_at_their_mean_and_go_through_a_vq_vae(shape):
    decoder = ConvDecoder(3, shape, (4,))
    decoder.output.weight.data.zero_()
    mean = torch.tensor([1.0, 2.0]).view(2, *[1] * len(shape[1:])).expand(shape)
    decoder.set_output_bias(mean)
    assert torch.equal(decoder(torch.zeros(1, 3))[0], mean)
    model, x = lvm.VQVAE.for_images(shape, lvm.likelihoods.Gaussian(), 4, 2, (4,)), torch.randn(3, *shape)
    lvm.VQLoss(model)(x).loss.backward()
    assert model.reconstruct(x).shape == model.sample(3).shape == x.shape
