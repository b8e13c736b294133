"""Every example that trains on images runs from its flags, writes what it promises, and comes back from its folder."""

import importlib
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lvm
from lvm import load
from lvm.runs.serialization import read_file

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_IMAGES = sorted(path.stem for path in EXAMPLES.glob("*.py") if "experiment.Experiment(" in path.read_text("utf-8"))
ON_IMAGES = [name for name in ON_IMAGES if name not in ("sonnet_vq_vae", "semi_supervised_vae")]  # claim no likelihood
FILES = {"config.json", "metrics.jsonl", "model.safetensors", "samples.png", "curves.png", "result.json"}


def save_data(folder, shape):
    generator, path = np.random.default_rng(0), folder / "data.npz"
    x = (
        generator.integers(256, size=(60, *shape), dtype=np.uint8)
        if len(shape) > 1
        else generator.normal(size=(60, *shape))
    )
    np.savez(path, x_train=x[:50], y_train=np.arange(50) % 2, x_test=x[50:], y_test=np.arange(10) % 2)
    return path


def run(name, monkeypatch, *flags):
    module = importlib.import_module(name)
    brief = ["--steps", "2", "--batch-size", "4", "--eval-size", "4", "--eval-samples", "2", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", [name, *brief, *map(str, flags)])
    lvm.experiment.launch(module.main, module.Settings)
    assert torch.tensor(1e-40) * 1 > 0, "Subnormal floats are still flushed."
    return module


@pytest.mark.parametrize(
    ("name", "shape", "flags"),
    [
        *(
            (name, *(((7, 5, 3), "") if number % 2 else ((7, 5), "--levels 2")))
            for number, name in enumerate(ON_IMAGES)
        ),
        ("vae", (7, 5, 3), "--network conv --conditional --components 2 --levels 4"),
        ("vae", (7,), "--optimizer soap --weight-decay 0.1 --gradient stl"),
        ("vamp_prior", (7,), "--weight-decay 0.1"),
        ("gated_pixelcnn", (7, 5, 3), "--softmax"),
        ("iwae", (7, 5), "--layers 2"),
        ("pixel_vae", (7, 5), "--latents two-level"),
    ],
)
def test_an_example_writes_its_folder_and_is_rebuilt_from_it(name, shape, flags, tmp_path, monkeypatch):
    path, out = save_data(tmp_path, shape), tmp_path / "run"
    monkeypatch.setattr(lvm.plot, "curves", lambda history, path: path.touch())  # slow, and tested with the plots
    module = run(name, monkeypatch, "--data", path, "--out", out, *flags.split())
    model, result = lvm.experiment.restore(module.make_model, out), json.loads((out / "result.json").read_text())
    assert FILES | ({"reconstructions.png"} if hasattr(model, "reconstruct") else set()) <= {
        f.name for f in out.iterdir()
    }
    assert result["test_examples"] == 4 and result["train_seconds"] > 0 and result["nll_stderr"] > 0

    restored, model = model, load(out, [item for item in vars(module).values() if isinstance(item, type)])
    torch.testing.assert_close(model.state_dict(), restored.state_dict(), rtol=0, atol=0)
    assert read_file(out / "model.safetensors")[1]["probe"] is not None
    recorded = model.preprocessing
    data = lvm.data.load(path, recorded["size"] and tuple(recorded["size"]))
    if data.levels != recorded["levels"]:
        data = data.binarize() if recorded["binarization"] else data.quantize(recorded["levels"])
    again = lvm.log_likelihood(model, data.test.subset(4), samples=2)
    assert (result["nll"], result["conditional"]) == (pytest.approx(again.nll), again.conditional)
    np.testing.assert_allclose(np.load(out / "scores.npy"), again.values, rtol=1e-6)
    bits = None if data.levels is None else pytest.approx(again.nll / math.prod(data.shape) / math.log(2))
    assert result["bits_per_dim"] == bits


def test_the_auto_encoder_reports_no_likelihood(tmp_path, monkeypatch):
    out = tmp_path / "run"
    run("pixel_vae", monkeypatch, "--data", save_data(tmp_path, (7, 5)), "--out", out, "--latents", "deterministic")
    assert json.loads((out / "result.json").read_text())["nll"] is None
    assert (out / "reconstructions.png").exists() and not (out / "samples.png").exists()


def test_the_sonnet_example_reports_the_squared_error_over_the_variance(tmp_path, monkeypatch):
    path, out = save_data(tmp_path, (7, 5, 3)), tmp_path / "run"
    module = run("sonnet_vq_vae", monkeypatch, "--data", path, "--out", out, "--lr", 0, "--batch-size", 45)
    model, result = load(out, [module.Residual, module.Fitted]), json.loads((out / "result.json").read_text())
    data = lvm.data.load(path)

    def error(x):
        return ((model.reconstruct(x) - x).square().mean() / data.train.images.float().var()).item()

    assert result["nll"] is None and result["error"] == pytest.approx(error(data.test.subset(4).images), rel=1e-4)
    assert result["train_error"] == pytest.approx(error(data.train.images), rel=0.01)  # only the codebook has moved


def test_the_sonnet_example_has_the_notebooks_loss():
    x, variance = torch.randint(256, (2, 3, 8, 12), dtype=torch.uint8), 0.06
    model = importlib.import_module("sonnet_vq_vae").make_model((3, 8, 12), 256, variance * 255**2).eval()
    unit = x / 255 - 0.5
    z = model.encoder[1:](unit)
    codes = model.quantizer(z).values
    theirs = (model.decoder.net[:-1](codes) - unit).square().mean() / variance + 0.25 * (z - codes).square().mean()
    ours = 2 * lvm.VQLoss(model).eval()(x).loss / x[0].numel() - math.log(2 * math.pi * variance * 255**2)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)


def test_a_run_of_an_earlier_release_resumes_although_the_example_has_more_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(lvm.plot, "curves", lambda history, path: None)
    flags, path = ["--data", save_data(tmp_path, (7, 5)), "--out", tmp_path / "run"], tmp_path / "run/config.json"
    run("vae", monkeypatch, *flags)
    config = json.loads(path.read_text())
    del config["identity"]["settings.arguments.network"]
    path.write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"(?s)network was absent.*--restart"):
        run("vae", monkeypatch, *flags)
    path.write_text(json.dumps(config | {"versions": config["versions"] | {"lvm": "0.1.0"}}))
    run("vae", monkeypatch, *flags, "--steps", 3)
    assert lvm.training.read_metrics(path.parent)[-1]["step"] == 3


@pytest.mark.parametrize("flag", ["--lr -1", "--batch-size 0", "--latents 0", "--average 2", "--seed -1", "--levels 1"])
def test_a_bad_flag_gives_one_line(flag, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"^error: [^\n]*$"):
        run("vae", monkeypatch, "--data", save_data(tmp_path, (7, 5)), "--out", tmp_path / "run", *flag.split())


def test_a_flag_that_torch_refuses_is_named(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--seed", "-2"])
    with pytest.raises(SystemExit, match="error: --seed -2 is too small"):
        lvm.experiment.launch(lambda settings: torch.zeros(settings.seed), lvm.experiment.ToySettings)


def test_a_fault_in_a_script_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script"])
    with pytest.raises(ValueError, match="invalid literal"):
        lvm.experiment.launch(lambda settings: int("x"), lvm.experiment.ToySettings)


def test_a_report_on_the_validation_data_does_not_depend_on_the_test_data(tmp_path, monkeypatch):
    monkeypatch.setattr(lvm.plot, "curves", lambda history, path: None)
    path, out = save_data(tmp_path, (7, 5)), tmp_path / "run"
    flags, arrays, reports = ["--data", path, "--out", out], dict(np.load(path)), {}
    for test in (arrays["x_test"], 255 - arrays["x_test"]):
        np.savez(path, **arrays | {"x_test": test})
        for split in ("valid", "test"):
            run("vae", monkeypatch, *flags, "--split", split)
            result = json.loads((out / f"result{'-valid' * (split == 'valid')}.json").read_text())
            reports.setdefault(result["split"], set()).add((result["nll"], (out / "reconstructions.png").read_bytes()))
    assert (len(reports["valid"]), len(reports["test"])) == (1, 2)


def test_the_default_folder_follows_the_identity(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lvm.plot, "curves", lambda history, path: None)
    data = ["--data", save_data(tmp_path, (7, 5)), "--levels", 2]
    for flags, folders, said in [
        ([], 1, "dynamically binarized"),
        (["--eval-samples", 3], 1, "Nothing left to train"),
        (["--steps", 3], 1, "Resuming"),
        (["--latents", 3], 2, "Pictures"),
        (["--steps", 1], 3, "Pictures"),
        (["--steps", 1, "--restart"], 3, "Starting over"),
    ]:
        run("vae", monkeypatch, *data, *flags)
        assert len(list(Path("runs").iterdir())) == folders and said in "".join(capsys.readouterr())


def test_the_information_example_stays_below_the_truth(tmp_path, monkeypatch):
    module = importlib.import_module("mutual_information")
    monkeypatch.setattr(module, "STEPS", 60)
    module.main(lvm.experiment.ToySettings(out=tmp_path))
    result = json.loads((tmp_path / "result.json").read_text())
    for name in ("Barber-Agakov", "InfoNCE"):
        found = torch.tensor(result[name])
        assert (found < torch.tensor(result["truth"])).all() and (found.diff() > 0).all()
    assert (tmp_path / "bounds.png").exists()


@pytest.mark.parametrize("optimizer", ["", "--weight-decay 0.1", "--optimizer soap"])
def test_both_encoders_of_the_iwae_train_at_their_own_rate(optimizer, tmp_path, monkeypatch):
    path, out = save_data(tmp_path, (7, 5)), tmp_path / "run"
    monkeypatch.setattr(lvm.plot, "curves", lambda history, path: None)
    flags = ["--data", path, "--out", out, "--layers", 2, "--levels", 2, *optimizer.split()]
    module = run("iwae", monkeypatch, *flags, "--encoder-lr", 0)
    torch.manual_seed(0)
    start = dict(module.make_model((1, 7, 5), 2, layers=2).named_parameters())
    for name, weight in load(out).named_parameters():
        assert torch.equal(weight, start[name]) == ("encoder" in name), name
    config = lvm.training.read_config(out)
    assert config["lr"] == config["notes"]["flags"]["lr"] > 0
    for lr, encoder_lr in ((0.1, -0.1), (-0.1, 0.1), ("nan", 0.1)):
        with pytest.raises(SystemExit, match=r"(lr|rate of the .*) must be a finite number of at least 0"):
            run("iwae", monkeypatch, *flags, "--lr", lr, "--encoder-lr", encoder_lr)


@pytest.mark.parametrize(("flag", "cause"), [("--stages", "at least one width"), ("--first-kernel", "at least 1")])
def test_a_size_of_zero_is_refused(flag, cause, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=cause):
        run("vlae", monkeypatch, "--data", save_data(tmp_path, (7, 5)), "--out", tmp_path / "run", flag, 0)


def test_each_layer_of_the_deep_vae_gets_its_own_free_bits(tmp_path, monkeypatch):
    flags = ["--data", save_data(tmp_path, (7, 5)), "--levels", 2, "--out", tmp_path / "run", "--channels", 4]
    run("deep_vae", monkeypatch, *flags, "--layers", 1, 2, "--free-bits", 500, "--warmup", 1)
    last = lvm.training.read_metrics(tmp_path / "run")[-1]
    assert last["valid/loss"] == pytest.approx(last["valid/distortion"] + 3 * 500)
    assert -last["valid/bound"] == pytest.approx(last["valid/distortion"] + last["valid/kl"])
