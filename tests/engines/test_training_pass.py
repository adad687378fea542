from contextlib import nullcontext

import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

import uqmed
from tests.inferers.makers import small_network
from uqmed import handlers
from uqmed.engines.fitting import Trainable
from uqmed.engines.frozen_cache import FrozenCache
from uqmed.engines.training_pass import TrainingPass

METHODS = [("regression", "bayescap"), ("regression", "scratch_generalized")] + [
    ("segmentation", name) for name in ("vvl", "last_layer", "error_cap", "ensemble", "sparse_vi")
]


def model_and_batch(task, method):
    torch.manual_seed(0)
    image = torch.randn(2, 1, 8, 8)
    model = uqmed.attach(small_network(1), task=task, method=method, example=image)
    return model, {"image": image, "label": (image > 0).float()}


def trainer_of(model, batches, inferer, device="cpu", epochs=1):
    return SupervisedTrainer(
        device,
        epochs,
        batches,
        Trainable(model),
        torch.optim.SGD(model.inferer.parameter_groups(), 1e-3),
        model.inferer.default_loss(model.task.likelihood),
        inferer=inferer,
        train_handlers=[handlers.Schedule(), handlers.ClipGradients()],
        decollate=False,
    )


@pytest.mark.parametrize(("task", "method"), METHODS)
def test_in_bfloat16_the_loss_stays_float32_and_close(task, method):
    losses, seen = [], set()
    for amp in (False, True):
        model, batch = model_and_batch(task, method)
        for layer in model.inferer.modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output, amp=amp: seen.add((amp, output.dtype)))
        trainer = trainer_of(model, [batch], TrainingPass(amp))
        trainer.run()
        losses.append(trainer.state.output["loss"].detach())
    assert seen == {(False, torch.float32), (True, torch.bfloat16)}
    assert losses[1].dtype == torch.float32
    torch.testing.assert_close(*losses, rtol=0.03, atol=0.01)


def test_the_cap_learns_from_the_full_precision_output():
    model, batch = model_and_batch("regression", "bayescap")
    assert torch.equal(TrainingPass(amp=True)(batch["image"], Trainable(model)).frozen, model.network(batch["image"]))


@pytest.mark.parametrize(("task", "method"), METHODS)
def test_a_step_reads_no_value_and_makes_no_tensor_elsewhere(task, method, monkeypatch):
    """Tensors on the meta device have no values, so whatever would wait for a GPU raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which does not know that device
    model, batch = model_and_batch(task, method)
    trainer = trainer_of(model.to("meta"), [batch] * 2, TrainingPass(), "meta")
    handlers.MLFlowHandler(None, "fit").attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.terminate_epoch(True))
    trainer.run()
    assert trainer.state.iteration == 2 and trainer.state.output["loss"].is_meta


def test_compile_wraps_the_network_once(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda network: compiled.append(network) or network)
    model, batch = model_and_batch("regression", "bayescap")
    trainer = trainer_of(model, [batch] * 3, TrainingPass(compile=True))
    trainer.run()
    assert compiled == [trainer.network]


@pytest.mark.parametrize(("views", "cache_gb", "calls"), [(2, 1, 6), (None, 1, 15), (2, 1e-9, 16)])
def test_the_frozen_network_runs_once_a_view_within_the_budget(views, cache_gb, calls):
    model, batch = model_and_batch("regression", "bayescap")
    seen = []
    model.network.register_forward_hook(lambda *_: seen.append(1))
    trainer_of(model, FrozenCache(model, [batch] * 3, views, cache_gb), TrainingPass(), epochs=5).run()
    assert len(seen) == calls


def test_cached_outputs_give_the_same_weights():
    states = []
    for views in (None, 1):
        model, batch = model_and_batch("regression", "bayescap")
        trainer_of(model, FrozenCache(model, [batch], views), TrainingPass(), epochs=4).run()
        states.append(model.inferer.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
