import pytest

import lvm
from lvm.likelihoods import Bernoulli


def test_the_plot_shows_the_blind_spot_of_the_masked_network_only(tmp_path):
    models = {
        "$masked$": lvm.PixelCNN((1, 5, 5), Bernoulli(), 8, 4),
        "gated": lvm.GatedPixelCNN((3, 5, 5), Bernoulli()),
    }
    page = lvm.plot.receptive_field(models, tmp_path / "field.png")
    masked, gated = (panel.images[0].get_array() for panel in page.axes)
    assert [index.tolist() for index in (masked == 1).nonzero()] == [[1], [4]]
    assert (gated == 1).sum() == 0 and (gated == 2).sum() == 12
    assert (tmp_path / "field.png").stat().st_size > 0


def test_an_embedding_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="embedding"):
        lvm.plot.receptive_field(lvm.PixelCNN((1, 3, 3), Bernoulli(), 4, 1, embed=True))
