import operator

import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import ValidationHandler
from monai.optimizers import WarmupCosineSchedule
from torch import nn

from uqmed import InputError, handlers, progress

BATCH = {"image": torch.ones(1, 1), "label": torch.ones(1, 1)}


def trainer_of(rate, extra=(), epochs=5, interval=1, patience=None):
    """Gradient descent on (w − 1)² from 0, validated against 0.75."""
    network = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(network.weight)
    shared = {"device": "cpu", "network": network, "decollate": False}
    validator = SupervisedEvaluator(
        val_data_loader=[BATCH | {"label": torch.full((1, 1), 0.75)}],
        key_val_metric={"loss": handlers.MeanScore(nn.MSELoss())},
        metric_cmp_fn=operator.lt,
        **shared,
    )
    trainer = SupervisedTrainer(
        max_epochs=epochs,
        train_data_loader=[BATCH],
        optimizer=torch.optim.SGD(network.parameters(), rate),
        loss_function=nn.MSELoss(),
        train_handlers=[ValidationHandler(interval, validator), handlers.KeepBest(validator, patience), *extra],
        **shared,
    )
    trainer.validator = validator
    return trainer


@pytest.mark.parametrize(("epochs", "interval"), [(5, 1), (2, 3)])
def test_the_best_epoch_is_kept(epochs, interval):
    trainer = trainer_of(0.25, epochs=epochs, interval=interval)
    trainer.run()
    assert trainer.network.weight.item() == 0.75


def test_training_stops_when_patience_runs_out():
    trainer = trainer_of(0.25, epochs=50, patience=3)
    trainer.run()
    assert (trainer.state.epoch, trainer.network.weight.item()) == (5, 0.75)


def test_a_resumed_run_remembers_its_best_epoch_and_that_it_stopped(tmp_path):
    for _ in range(2):
        trainer = trainer_of(0.25, epochs=50, patience=3)
        handlers.Resume(tmp_path / "train.pt", trainer.validator).attach(trainer)
        trainer.run()
        assert (trainer.state.epoch, trainer.network.weight.item()) == (5, 0.75)
    assert trainer.state.output is None


@pytest.mark.parametrize("kind", ["cosine", "steps"])
def test_a_resumed_run_goes_on_with_its_schedule(tmp_path, kind):
    def rates(path, last_epoch):
        trainer, seen = trainer_of(0.1, [handlers.Schedule(kind)], epochs=10), []
        handlers.Resume(path, trainer.validator).attach(trainer)
        trainer.add_event_handler(
            Events.ITERATION_STARTED, lambda: seen.append(trainer.optimizer.param_groups[0]["lr"])
        )
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=last_epoch), trainer.terminate)
        trainer.run()
        return seen

    assert [rate for last in (3, 4, 10) for rate in rates(tmp_path / "train.pt", last)] == rates(None, 10)


def test_the_cosine_schedule_is_monais():
    trainer, rates = trainer_of(0.1, [handlers.Schedule()], epochs=60), []
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: rates.append(trainer.optimizer.param_groups[0]["lr"]))
    trainer.run()
    monais = WarmupCosineSchedule(torch.optim.SGD(trainer.network.parameters(), 0.1), 3, 60, warmup_multiplier=0.05)
    expected = [0.1 * monais.lr_lambda(step) for step in range(60)]
    assert rates == pytest.approx(expected)


def test_divergence_is_named():
    with pytest.raises(InputError, match="diverged.*Lower the learning rate"):
        trainer_of(1e20).run()


def test_clipping_bounds_the_step():
    trainer = trainer_of(1.0, [handlers.ClipGradients(0.1)], epochs=1)
    trainer.run()
    assert trainer.network.weight.item() == pytest.approx(0.1)


def test_the_papers_steps_and_the_loss_follow_the_run():
    trainer, rates, shares = trainer_of(0.1, [handlers.Schedule("steps")], epochs=10), [], []
    trainer.loss_function.anneal = shares.append
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: rates.append(trainer.optimizer.param_groups[0]["lr"]))
    trainer.run()
    assert rates == pytest.approx([0.1] * 3 + [0.01] * 3 + [0.001] * 3 + [0.0001])
    assert shares == pytest.approx([step / 10 for step in range(10)])


def test_a_log_gets_the_time_left(monkeypatch, caplog):
    clock = iter(range(0, 1000, 40))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with caplog.at_level("INFO", "uqmed"):
        assert list(progress.tracked("abcd", "Reading")) == list("abcd")
    assert "Reading: 25%, 0:02:00 left" in caplog.text


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    trainer_of(0.1, [handlers.Progress("Training [bold]")]).run()
    shown = capsys.readouterr().err
    assert "Training [bold]" in shown and "100%" in shown and "left" in shown
