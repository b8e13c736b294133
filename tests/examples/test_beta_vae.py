import json

import beta_vae
import numpy as np
import pytest
import torch

import lvm
from lvm.data import sprites
from lvm.evaluation import embeddings, mutual_information_gap

QUICK = {"steps": 3, "eval_size": 4, "eval_samples": 2, "valid_size": 8, "device": "cpu"}


class Witness:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_file_laid_out_like_dsprites_is_scored_and_its_metadata_is_never_unpickled(tmp_path):
    factors = np.random.default_rng(0).integers(sprites.FACTOR_SIZES, size=(300, 5))
    classes, file, out = np.c_[np.zeros(300, int), factors], tmp_path / "dsprites.npz", tmp_path / "run"
    np.savez_compressed(
        file,
        metadata=np.array({"author": Witness(tmp_path / "unpickled")}),
        imgs=sprites.render(factors)[:, 0].numpy(),
        latents_classes=classes,
        latents_values=1 + classes / 10,
    )
    beta_vae.main(beta_vae.Settings(data=str(file), out=out, penalty="total-correlation", **QUICK))
    assert not (tmp_path / "unpickled").exists() and (out / "traversals.png").exists()

    result, train = json.loads((out / "result.json").read_text()), lvm.data.load(file).train
    assert torch.equal(train.images, sprites.render(train.factors))
    codes = embeddings(lvm.experiment.restore(beta_vae.make_model, out), train)
    assert result["mig"] == pytest.approx(mutual_information_gap(codes, train.factors))
    assert result["factor_split"] == "train" and np.shape(result["factor_information"]) == (5, 10)
    assert 0.2 < result["beta_vae_metric"] <= 1


def test_images_without_factors_get_a_likelihood_and_no_scores(tmp_path):
    np.save(tmp_path / "colour.npy", np.random.default_rng(0).integers(256, size=(20, 5, 35, 3), dtype=np.uint8))
    beta_vae.main(
        beta_vae.Settings(data=str(tmp_path / "colour.npy"), out=tmp_path / "run", penalty="capacity", **QUICK)
    )
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["nll"] > 0 and result["mig"] is None and result["beta_vae_metric"] is None


@pytest.mark.parametrize("penalty", ["kl", "total-correlation"])
@pytest.mark.parametrize(("beta", "side", "first"), [(1, 64, 1), (4, 64, 102.4), (4, 32, 25.6), (50, 32, 50)])
def test_a_beta_above_one_starts_higher_on_larger_images(beta, side, first, penalty):
    train = lvm.data.load_unsplit(torch.randint(2, (3, 1, side, side), dtype=torch.uint8))
    model = beta_vae.make_model(train.shape, 2, channels=(2, 2, 2, 2)).double()
    objective = beta_vae.make_objective(model, beta_vae.Settings(beta=beta, penalty=penalty, ramp_steps=1), train)
    for weight in (first, beta):
        loss, _, metrics = objective(train.images)
        penalized = metrics["kl" if penalty == "kl" else "total_correlation"]
        rest = (1 + weight - beta) * (metrics["kl"] - penalized)
        assert loss.item() == pytest.approx((metrics["distortion"] + weight * penalized + rest).item(), abs=1e-8)
        objective.advance()


@pytest.mark.parametrize("start", [-1.0, float("nan"), float("inf")])
def test_a_start_that_is_no_weight_is_refused_by_its_flag(start):
    with pytest.raises(ValueError, match="--start-beta must be a finite number of at least 0"):
        beta_vae.Settings(start_beta=start)
