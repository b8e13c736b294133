"""What the user has frozen, scheduled or asked for stands."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from training.toys import PIXELS, Denoise, Location, X, assert_same, interrupt, train, vae

import lvm
from lvm.objectives import BetaTCVAE, Capacity, FreeBits, Warmup
from lvm.objectives.kl_weights import Beta
from lvm.training.options import make_optimizer

ONES = torch.ones(40, 1)


def floored(base):
    class Floor(base):
        def forward(self, kl):
            return kl[0].sum().clamp(min=2.0)

    return lvm.ELBO(vae(), beta=Floor())


def two_blocks():
    def block():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

    return nn.Sequential(block(), block())


def modes_in_training(model):
    """Return whether the BatchNorm and the dropout of each block train in a `fit`."""
    seen = []

    def update(stepper, x, context):
        seen.append([layer.training for block in model for layer in block[1:]])
        stepper.descend(x)

    train(Denoise(model), steps=1, update=update)
    return seen[0]


@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda block: block.requires_grad_(False)])
def test_a_frozen_part_stays_frozen_in_every_fit_until_it_is_thawed(freeze):
    model = two_blocks()
    freeze(model[0])
    before = copy.deepcopy(model[0][1].running_mean)
    assert modes_in_training(model) == modes_in_training(model.eval()) == [False, False, True, True]
    assert torch.equal(model[0][1].running_mean, before) and not any(part.training for part in model.modules())
    assert modes_in_training(model.train().requires_grad_(True)) == [True] * 4


def test_the_eval_mode_that_fit_left_freezes_nothing_but_the_users_does():
    model = two_blocks()
    assert modes_in_training(model.eval()) == modes_in_training(model) == [True] * 4
    assert modes_in_training(nn.Sequential(model[0], two_blocks()[1])) == [True] * 4
    modes_in_training(model)
    model.train()[1].eval()
    assert modes_in_training(model) == [True, True, False, False]


def test_a_parameter_that_a_users_module_updates_by_itself_is_not_frozen():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.passes = nn.Embedding.from_pretrained(torch.zeros(1, 1))

        def forward(self, x):
            self.passes.weight.data += self.training
            return x

    model = nn.Sequential(nn.Linear(3, 3), Running())
    train(Denoise(model), steps=3)
    assert model[1].passes.weight == 3


def test_a_frozen_codebook_stays_while_the_decoder_is_tuned():
    model = lvm.VQVAE.for_images((1, 4, 4), lvm.likelihoods.Bernoulli(), 4, 2, (2,))
    train(lvm.VQLoss(model), PIXELS, steps=2)
    before, decoder = copy.deepcopy(model.quantizer), copy.deepcopy(model.decoder)
    model.encoder.requires_grad_(False)
    model.quantizer.requires_grad_(False)
    train(lvm.VQLoss(model), 1 - PIXELS, steps=2)
    assert_same(model.quantizer, before)
    assert not torch.equal(model.decoder.net.output.bias, decoder.net.output.bias)


@pytest.mark.parametrize("frozen", [nn.Linear(100, 100), nn.Embedding(100, 100)])
def test_no_step_after_the_first_touches_frozen_weights(frozen):
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            sizes.extend(item.numel() for item in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(item))
            return function(*args, **(kwargs or {}))

    def update(stepper, x, context):
        sizes.clear()
        with Largest():
            stepper.descend(x)

    sizes, objective = [], Location()
    objective.frozen = frozen.requires_grad_(False)
    train(objective, steps=2, update=update, average=0.9)
    assert 0 < max(sizes) < 100


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=5, gamma=0.5),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=24),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [4, 9])], [6]
    ),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_gives_the_weights_of_a_plain_loop_and_resumes(tmp_path, make):
    def parts():
        objective = Location()
        return objective, make(torch.optim.SGD(objective.parameters(), 0.05, momentum=0.5))

    plain, scheduler = parts()
    for _ in range(24):
        scheduler.optimizer.zero_grad()
        plain(ONES).loss.backward()
        scheduler.optimizer.step()
        scheduler.step()
    (objective, scheduler), stop = parts(), [lambda run, row: row["step"] == 12 and interrupt(None)]
    with pytest.raises(KeyboardInterrupt):
        train(objective, ONES, schedule=scheduler, out=tmp_path, callbacks=stop)
    for again, schedule in (parts(), (objective, scheduler)):  # new objects, and the same ones
        assert train(again, ONES, schedule=schedule, out=tmp_path).steps == 24
        torch.testing.assert_close(again.state_dict(), plain.state_dict())


@pytest.mark.parametrize("how", ["plateau", "as a callback", "in a callback", "in a partial"])
def test_a_scheduler_by_validations_or_epochs_resumes(tmp_path, how):
    def rates(epochs):
        optimizer = torch.optim.SGD((objective := Location()).parameters(), 0.01)
        if how == "plateau":  # validation gets worse each time
            options = {"schedule": lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)}
        else:
            scheduler = lr_scheduler.StepLR(optimizer, 3)
            own = lambda run, row: "valid/loss" in row and scheduler.step()  # noqa: E731
            if how == "in a partial":
                own = partial(lambda held, run, row: "valid/loss" in row and held.step(), scheduler)
            options = {"optimizer": optimizer, "callbacks": [scheduler if how == "as a callback" else own]}
        run = train(objective, ONES, -ONES, epochs=epochs, out=tmp_path, **options)
        return [row["lr"] for row in run.history if "valid/loss" in row]

    rates(2)
    assert rates(5) == pytest.approx([0.01, 0.01, 0.01, 0.001, 0.001])


def test_valid_every_validates_by_steps_and_stops_by_them():
    def validated(**options):
        return [row["step"] for row in train(Location(), X, X, valid_every=7, **options).history if "valid/loss" in row]

    assert validated() == [7, 14, 21, 24]
    assert validated(callbacks=[lambda run, row: row["step"] >= 8 and run.stop()]) == [7, 14]


def test_a_step_above_a_gradient_norm_is_skipped(capsys):
    def run(x, **options):
        return train(Location(), x, batch_size=1, epochs=1, optimizer=torch.optim.SGD, lr=0.1, schedule=None, **options)

    spiked = run(torch.cat([ONES[:9], 1000 * ONES[:1]]), skip_above=10.0)
    assert_same(spiked.objective, run(ONES[:9]).objective)
    assert "1 of 10 steps had a gradient above 10" in capsys.readouterr().err
    with pytest.raises(FloatingPointError, match="gradient, 2, was above skip_above"):
        run(ONES, skip_above=1.0)
    assert run(ONES[:1], skip_above=1.0).steps == 1


@pytest.mark.parametrize("data", [X, DataLoader(X, 5)])
def test_repeated_calls_go_on_to_new_batches_and_noise(data):
    def seen(*calls):
        found, model = [], nn.Linear(3, 3)
        for steps in calls:
            note = lambda stepper, x, context: found.append(x + torch.rand(()))  # noqa: E731
            train(Denoise(model), data, epochs=None, steps=steps, update=note)
        return torch.stack(found)

    assert torch.equal(seen(3, 3, 2, 5), seen(13))


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("coupled", [False, True])
def test_a_last_batch_of_one_trains(coupled, loader):
    objective, x = (BetaTCVAE(vae(), 11), PIXELS[:11]) if coupled else (Denoise(), X[:11])
    sizes = []
    objective.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    run = train(objective, DataLoader(x, 5) if loader else x, x, epochs=1)
    assert sizes[: run.steps] == ([5, 5, 2] if loader else [5, 6])
    assert all(value is not None for row in run.history for value in row.values())


def test_float16_weights_are_refused_and_flows_take_half_precision():
    with pytest.raises(ValueError, match="float16"):
        train(lvm.ELBO(vae().half()), PIXELS)
    model = vae(lvm.FlowPrior(2))
    train(lvm.ELBO(model), PIXELS, steps=5, lr=0.05)
    z = torch.randn(5, 2)
    expected = model.prior().log_prob(z)
    for dtype in (torch.float16, torch.bfloat16):
        prior = copy.deepcopy(model.prior).to(dtype)()
        torch.testing.assert_close(prior.log_prob(z), expected, rtol=0.05, atol=0)
        assert prior.sample((3,)).dtype == torch.float32


@pytest.mark.parametrize(
    "make",
    [
        lambda: BetaTCVAE(vae(), 40),
        lambda: lvm.ELBO(vae(), beta=Warmup(5, to=FreeBits(1.0))),
        lambda: lvm.ELBO(vae(), beta=Capacity(2.0, 5)),
        *(partial(floored, base) for base in (Beta, nn.Module)),
    ],
)
def test_a_loss_that_couples_examples_is_refused_under_accumulation(make):
    with pytest.raises(ValueError, match="couples the examples"):
        train(make(), PIXELS, accumulate=2)


def test_a_plain_module_as_the_weight_gets_the_kl_of_all_processes(monkeypatch):
    monkeypatch.setattr(lvm.ranks, "count", lambda: 2)
    monkeypatch.setattr(lvm.ranks, "batch_mean", lambda mean: mean + 4)
    assert floored(nn.Module).weight((torch.ones(()),)) == 5


def test_a_scheduler_that_cannot_be_saved_is_refused(tmp_path):
    lr_scheduler.StepLR(optimizer := torch.optim.SGD((objective := Location()).parameters()), 5)
    with pytest.raises(ValueError, match="scheduler that fit cannot find"):
        train(objective, optimizer=optimizer, out=tmp_path)


def test_a_scheduler_with_new_settings_goes_on_from_the_runs_step(tmp_path):
    for steps in (4, 8):
        scheduler = lr_scheduler.CosineAnnealingLR(torch.optim.SGD((objective := Location()).parameters(), 0.1), steps)
        run = train(objective, schedule=scheduler, steps=steps, out=tmp_path, resume_anyway=True)
    assert run.history[4]["lr"] == pytest.approx(0.05)


def test_a_callback_freezes_and_thaws_a_part_also_across_a_resume(tmp_path):
    def run(steps, out=None):
        def toggle(run, row):
            if row["step"] in (8, 16):
                objective.model[0].requires_grad_(row["step"] == 16)

        torch.manual_seed(0)
        objective = Denoise(two_blocks())
        return train(objective, steps=steps, out=out, schedule=None, callbacks=[toggle]).objective.model[0]

    assert_same(run(8, tmp_path), run(16, tmp_path))
    assert run(24, tmp_path)[1].num_batches_tracked == 16
    assert_same(run(24, tmp_path), run(24))
    (objective := Denoise()).model[0].requires_grad_(False)
    with pytest.raises(ValueError, match="the optimizer does not have it"):
        train(objective, callbacks=[lambda run, row: objective.requires_grad_(True)])


@pytest.mark.parametrize("order", [1, -1])
def test_the_rate_of_a_part_inside_another_wins(order):
    inner = nn.Linear(1, 1, bias=False)
    outer = nn.Sequential(inner, nn.Linear(1, 1, bias=False))
    whole = nn.Sequential(outer, nn.Linear(1, 1, bias=False))
    rates = dict([(inner, 0.0), (outer, 0.5)][::order])
    optimizer = make_optimizer(whole, torch.optim.SGD(whole.named_parameters()), 0.1, rates)
    found = {name: group["lr"] for group in optimizer.param_groups for name in group["param_names"]}
    assert found == {"0.0.weight": 0.0, "0.1.weight": 0.5, "1.weight": 0.1}
    assert optimizer.param_groups[0]["lr"] == 0.1
