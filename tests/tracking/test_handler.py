import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import LrScheduleHandler, MeanAbsoluteError, ValidationHandler, from_engine

from uqmed.handlers.mlflow import MLFlowHandler
from uqmed.tracking import Tracker


@pytest.mark.parametrize("decollate", [False, True])
def test_monai_engines_log_a_point_for_each_epoch(output_dir, read_store, decollate):
    # With zero input and no bias the output stays 0, so the two batches' losses stay 1 and 3.
    network = torch.nn.Linear(1, 1, bias=False)
    batches = [{"image": torch.zeros(2, 1), "label": torch.full((2, 1), label)} for label in (1.0, 3.0)]
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    schedule = LrScheduleHandler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), print_lr=False)

    with Tracker(output_dir, run_name="job") as tracker:
        evaluator = SupervisedEvaluator(
            "cpu",
            batches,
            network,
            key_val_metric={"mae": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))},
            val_handlers=[MLFlowHandler(tracker, "val")],
        )
        handlers = [schedule, ValidationHandler(2, evaluator), MLFlowHandler(tracker, "train")]
        SupervisedTrainer(
            "cpu", 2, batches, network, optimizer, torch.nn.L1Loss(), train_handlers=handlers, decollate=decollate
        ).run()

    store = read_store(output_dir)
    run = store.runs["job"]
    assert {name: store.curve(run, name) for name in run.data.metrics} == {
        "train/loss": [(1, 2.0), (2, 2.0)],
        "train/learning_rate": [(1, 0.5), (2, 0.25)],
        "val/mae": [(2, 2.0)],
    }


def test_only_scalar_metrics_are_logged_and_nested_ones_keep_their_prefix(output_dir, read_store):
    engine = Engine(lambda engine, batch: None)
    metrics = {"head": {"psnr": torch.tensor(28.0), "n": np.int64(4)}, "bins": torch.ones(3), "no": None, "text": "a"}
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(metrics))

    with Tracker(output_dir, run_name="job") as tracker:
        MLFlowHandler(tracker, "test").attach(engine)
        engine.run([0])

    assert read_store(output_dir).runs["job"].data.metrics == {"test/head/psnr": 28, "test/head/n": 4}


def test_a_bare_loss_is_averaged_within_each_epoch(output_dir, read_store):
    engine = Engine(lambda engine, batch: float(engine.state.iteration))

    with Tracker(output_dir, run_name="job") as tracker:
        MLFlowHandler(tracker, "train").attach(engine)
        engine.run([0, 0], max_epochs=2)

    store = read_store(output_dir)
    assert store.curve(store.runs["job"], "train/loss") == [(1, 1.5), (2, 3.5)]


def test_steps_never_read_the_loss_back_from_its_device():
    # A tensor on the meta device has no value, so reading one raises.
    engine = Engine(lambda engine, batch: {"loss": torch.ones((), device="meta")})
    MLFlowHandler(tracker=None, prefix="train").attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), engine.interrupt)

    assert engine.run([0] * 5).iteration == 3
