import pytest
import torch
from torch.nn import functional as F

from lvm import nn


@pytest.mark.parametrize("mask", ["A", "B"])
@pytest.mark.parametrize(("size", "dilation", "colours"), [(3, 1, 1), (5, 2, 1), (3, 2, 3), (1, 1, 3)])
def test_masked_conv_equals_a_square_kernel_times_the_paper_s_mask(mask, size, dilation, colours):
    layer, x = nn.MaskedConv2d(6, 9, size, mask, colours=colours, dilation=dilation), torch.randn(2, 6, 5, 7)
    weight, centre = F.pad(layer.weight.detach(), (0, 0, 0, size // 2)), size // 2
    weight[:, :, centre, centre + 1 :] = 0
    for out in range(9):
        for source in range(6):
            if source // (6 // colours) >= out // (9 // colours) + (mask == "B"):
                weight[out, source, centre, centre] = 0
    torch.testing.assert_close(layer(x), F.conv2d(x, weight, layer.bias, 1, dilation * centre, dilation))


@pytest.mark.parametrize(
    ("stack", "mask", "rows", "columns"),
    [
        ("vertical", "B", [2, 3], [2, 3, 4]),
        ("vertical", "A", [1, 2], [2, 3, 4]),
        ("horizontal", "B", [2, 3], [1, 2, 3]),
        ("horizontal", "A", [2, 3], [0, 1, 2]),
    ],
)
def test_shifted_conv_sees_its_rectangle(stack, mask, rows, columns):
    x = torch.zeros(1, 1, 5, 6, requires_grad=True)
    nn.ShiftedConv2d(1, 1, (2, 3), stack, mask)(x)[0, 0, 3, 3].backward()
    assert x.grad[0, 0].nonzero().tolist() == [[row, column] for row in rows for column in columns]


@pytest.mark.parametrize("stack", ["vertical", "horizontal"])
@pytest.mark.parametrize("size", [(1, 1), (5, 4), (4, 7)])
def test_resampling_is_a_shifted_conv_on_every_other_position(stack, size):
    down, up, x = nn.ShiftedDownsample(2, 2, stack), nn.ShiftedUpsample(2, 2, stack), torch.randn(3, 2, *size)
    plain = nn.ShiftedConv2d(2, 2, down.weight.shape[2:], stack)
    plain.load_state_dict(down.state_dict())
    torch.testing.assert_close(down(x), plain(x)[:, :, ::2, ::2])
    spread = torch.zeros_like(x)
    spread[:, :, ::2, ::2] = x[:, :, ::2, ::2]
    plain.load_state_dict(up.state_dict())
    torch.testing.assert_close(up(x[:, :, ::2, ::2], size), plain(spread))


def test_attention_is_a_softmax_over_earlier_positions_and_a_null_one():
    layer, x = nn.CausalAttention(3, 4, heads=2), torch.randn(1, 3, 2, 3)
    query, (key, value) = layer.query(x).reshape(2, 2, 6), layer.key_value(x).reshape(2, 2, 2, 6)
    weights = (query.mT @ key / 2**0.5).exp().tril(-1)
    expected = value @ (weights / (1 + weights.sum(-1, keepdim=True))).mT
    torch.testing.assert_close(layer(x), expected.reshape(1, 4, 2, 3))


def test_gated_activation_keeps_colours_apart():
    x = torch.randn(2, 6)
    torch.testing.assert_close(nn.GatedActivation()(x), x[:, :3].tanh() * x[:, 3:].sigmoid())
    torch.testing.assert_close(nn.GatedActivation(colours=3)(x), x[:, ::2].tanh() * x[:, 1::2].sigmoid())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("context", [None, 2])
def test_masked_mlp_links_each_entry_to_exactly_the_earlier_ones(reverse, context, float64):
    net = nn.MaskedMLP(5, [5, 5, 12], outputs=2, context=context, reverse=reverse)
    given = None if context is None else torch.randn(1, 2)
    jacobian = torch.autograd.functional.jacobian(lambda x: net(x[None], given).reshape(5, 2), torch.randn(5))
    earlier = torch.ones(5, 5).bool().tril(-1)
    assert torch.equal(jacobian.ne(0), (earlier.T if reverse else earlier)[:, None].expand(5, 2, 5))


@pytest.mark.parametrize("features", [1, 3])
def test_every_output_of_a_masked_mlp_sees_the_context(features):
    first, second = nn.MaskedMLP(features, [8, 8], 2, context=2)(torch.zeros(2, features), torch.randn(2, 2))
    assert (first != second).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.MaskedConv2d(1, 1, 4), "odd, got 4"),
        (lambda: nn.MaskedConv2d(1, 1, 1, "A"), "sees nothing"),
        (lambda: nn.MaskedConv2d(1, 1, 3, "C"), "'A'.*'B', got 'C'"),
        (lambda: nn.MaskedConv2d(2, 6, colours=3), "3 colours needs a channel, got 2"),
        (lambda: nn.MaskedConv2d(2, 6)(torch.zeros(1, 3, 4, 4)), r"\(batch, 2, height, width\), got \(1, 3, 4, 4\)"),
        (lambda: nn.ShiftedUpsample(1, 1, "vertical")(torch.zeros(1, 1, 2, 2), (5, 4)), r"\(2, 2\), got \(5, 4\)"),
        (lambda: nn.CausalAttention(4, 6, heads=4), "6 channels of attention, got 4"),
        (lambda: nn.ContextBias(2, 3)(torch.zeros(1, 3, 4, 4), torch.zeros(1, 2, 2, 2)), r"\(4, 4\), got \(1, 2, 2, 2"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
