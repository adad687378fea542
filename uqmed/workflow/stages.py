"""The five stages. Each runs what the config declares, whatever the task and the method."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from monai.utils import set_determinism
from torch import nn

from uqmed import processes
from uqmed.data.structures import spread
from uqmed.datasets import CaseSet
from uqmed.datasets.sample import image_and_label
from uqmed.datasets.seeding import seed_epoch
from uqmed.engines import Calibrator, CaseEvaluator, fitting
from uqmed.engines.predictions import SMALL_BATCH
from uqmed.errors import InputError
from uqmed.model.folder import Manifest, ModelFolder, load_weights
from uqmed.networks.outputs import one_output
from uqmed.report import write_figures
from uqmed.results.table import FORMAT_VERSION
from uqmed.summary import Findings
from uqmed.summary.calibration import calibration_findings
from uqmed.workflow import closing, lineage
from uqmed.workflow.failures import stopped_with_a_message
from uqmed.workflow.job import Job
from uqmed.workflow.survey import Survey
from uqmed.workflow.unfinished import alone_in

logger = logging.getLogger(__name__)


def run(job: Job) -> None:
    """What a config's ``run`` calls: the job's stages, in one MLflow run."""
    with stopped_with_a_message(job.scrub):
        if job.settings.distributed or int(os.environ.get("WORLD_SIZE", 1)) > processes.count():
            if job.learns and not job.settings.distributed:
                raise InputError("To train under torchrun, add the overlay multi_gpu_train.yaml.")
            job.set(device=processes.join(job.settings.device))
            logging.disable(logging.NOTSET if processes.is_first() else logging.WARNING)
        with alone_in(job.output_dir):
            if "predictions" not in job.config or not job.learns:  # stored predictions start from no model
                logger.info("Model: %s.", job.models.origin if job.models.source else "a new network")
            job.take_stored_settings()
            with job.scrubbed_log():
                with processes.first_before_others():  # it saves the split and the pseudonyms
                    for note in job.selection.notes:
                        logger.info(note)
                with job.tracker:
                    run_stages(job)
        processes.leave()
        # These name the output folder as the user has to type it.
        for line in [*job.closing_lines, *filter(None, [job.settings.note]), closing.mlflow_line(job.tracker)]:
            logger.info(line)
        if job.problems and processes.is_first():
            raise InputError(closing.problem_text(job.problems))


def run_stages(job: Job) -> dict[str, dict[str, float]]:
    """Also gives the time of each."""
    job.tracker.log_settings({"bundle": job.configs.parent.name, **job.settings_in_use})
    times = {}
    for stage in job.stages:
        logger.info("Stage %s, on %s.", stage, job.settings.device)
        processes.wait_for_all()
        started, cpu_started = time.monotonic(), time.process_time()
        set_determinism(job.settings.seed)
        {"train": train, "fit": fit, "calibrate": calibrate}.get(stage, run_cases)(job)
        times[stage] = {"seconds": time.monotonic() - started, "cpu_seconds": time.process_time() - cpu_started}
        job.tracker.log_metrics({f"{stage}/{clock}": value for clock, value in times[stage].items()})
    job.tracker.log_settings(job.settings_in_use | lineage.model_settings(job))
    if processes.is_first() and job.learns:
        job.unfinished.clear()
    return times


def train(job: Job) -> None:
    settle_auto_settings(job)
    network, earlier = job.get("network"), job.models.current
    if earlier is not None:
        load_weights(network, earlier.network, job.models.place)
    example = job.get("validate::dataset")[0]["image"][None].to(job.settings.device)
    try:
        one_output(network.eval(), example, None, logits=False)
    except InputError as error:
        raise InputError(
            f"{error}\nEach level of the network halves the image, so choose a size that allows it."
        ) from None
    _log_training_data(job)
    with _channels_last(network):
        job.get("train::trainer").run()
    structures = job.get("model").task.structures
    manifest = Manifest(
        settings=job.network_settings, structures=structures, **_seen(job, earlier.manifest if earlier else Manifest())
    )
    job.models.keep(ModelFolder(network.state_dict(), manifest), "train")


def fit(job: Job) -> None:
    settle_auto_settings(job)
    model, earlier = job.get("model"), job.models.current
    assert earlier is not None
    load_weights(model.plain, earlier.network, job.models.place)
    named = {"bundle": job.configs.parent.name, "settings": job.network_settings | job.method_settings}
    if not model.inferer.runs_network:
        model.attach(model.plain.example())
        model.note(**named)
        return job.models.keep(model.stored(), "fit")
    training, validation = job.get("fit::dataloader"), job.get("validate::dataloader")
    _log_training_data(job)
    # From another seed than the network's, so that a copy of it starts from other weights.
    torch.manual_seed(seed_epoch(training, job.settings.seed, 0))
    model.inferer.build_network = lambda: job.build_anew("network_def")
    model.attach(processes.gathered(image_and_label(next(iter(validation)))[0])[0])  # the same in each process
    trainer = job.get("fit::trainer") if model.inferer.has_weights else None
    with _channels_last(model.inferer) if model.inferer.trains_backbone else nullcontext():
        fitting.fit(model, trainer, training, validation)
    processes.take_first_weights(model.inferer)
    model.note(**named, **_seen(job, earlier.manifest))
    return job.models.keep(model.stored(), "fit")


def calibrate(job: Job) -> None:
    model, reader = job.ready_model(), job.get("reader")
    calibrator = Calibrator(model, job.guarantee, job.triage, job.output_dir)
    calibrator.num_workers = job.config.get("num_workers", 0)
    calibrator.voxels_a_batch = SMALL_BATCH if job.parent else 0
    calibration = CaseSet(job.cases("calibration"), reader)
    training = spread(job.cases("train"), Calibrator.ENOUGH_TRAINING_CASES)
    calibrator.estimate(CaseSet(job.cases("val"), reader), CaseSet(training, reader, labelled=False))
    source = job.data_name or "the calibration data"
    source += ", degraded by simulation" * getattr(reader, "simulate", False)
    source += ", each predicted by one fold" * job.selection.cohort.is_cross_validation
    thresholds = calibrator.set_thresholds(calibration, source)
    model.note(wrapped=job.wrapped)
    # As it will be read from its folder, so that it has the same digest in this job and in later ones.
    model.calibration = model.calibration.model_copy(update={"weights": model.stored().digest})
    job.models.keep(model.stored(), "calibrate")
    job.notes += calibrator.notes
    job.problems |= {name: one.message for name, one in calibrator.problems.items()}
    numbers = model.calibration.scales | {
        model.task.named(key): bound.threshold for key, bound in thresholds.bounds.items()
    }
    numbers |= {"patients": thresholds.patients}
    accept_from = thresholds.triage.accept_from if thresholds.triage else None
    job.tracker.log_metrics(
        {f"calibrate/{name}": value for name, value in {**numbers, "accept_from": accept_from}.items()}
    )
    for use, role in (("validation", "val"), ("calibration", "calibration")):
        lineage.log_data(job, use, job.cases(role))
    findings = calibration_findings(model)
    job.closing_lines = closing.calibration_lines(
        findings.promises, thresholds.triage, model.task.quality_name, thresholds.origin
    )
    if processes.is_first():
        job.tracker.describe(job.closing_lines)
        lineage.log_model(job, model, job.closing_lines)
        _log_figures(job, findings, "calibration_")


def run_cases(job: Job) -> None:
    """``evaluate`` and ``infer``, which differ only in the labels."""
    lineage.link_model(job, model := job.ready_model())
    evaluator: CaseEvaluator = job.get("evaluator")
    evaluator.run()
    summary = evaluator.summary
    job.problems |= {row["case_id"]: row["message"] for row in summary.rows if row["status"] != "ok"}
    just_set = model.calibration.thresholds if "calibrate" in job.stages else None
    for warning in summary.warnings:
        if not (just_set and warning in just_set.warnings):  # calibration has said those
            logger.warning(warning)
    lineage.log_metrics(job, {**evaluator.state.metrics, "format_version": FORMAT_VERSION}, summary.findings)
    for path in summary.files:
        job.tracker.log_file(path, private=True)
    if summary.findings and summary.report:
        _log_figures(job, summary.findings)
        lineage.log_structures(job, summary.findings)
        job.tracker.describe(closing.result_lines(lineage.for_store(job, summary.findings)))
        job.closing_lines = [*closing.result_lines(summary.findings), f"Report: {summary.report}"]


@contextmanager
def _channels_last(network: nn.Module) -> Iterator[None]:
    """Faster to train in. Predictions keep the usual layout, as another changes their last bits."""
    # In this layout, the backward pass of a narrow strided 1×1 convolution aborts the process on some processors.
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d))
    is_safe = not any(min(layer.kernel_size) == 1 and max(layer.stride) > 1 for layer in layers)
    if is_safe and all(weight.ndim < 5 for weight in network.parameters()):
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    yield
    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _log_figures(job: Job, findings: Findings, prefix: str = "") -> None:
    with tempfile.TemporaryDirectory(prefix=".figures-", dir=job.output_dir) as folder:
        for figure in write_figures(Path(folder), findings):
            job.tracker.log_file(figure.rename(figure.with_name(prefix + figure.name)), private=False)


def _log_training_data(job: Job) -> None:
    for use, section in (("training", "train"), ("validation", "validate")):
        lineage.log_data(job, use, job.get(f"{section}::dataset").data)


def _seen(job: Job, earlier: Manifest) -> dict[str, Any]:
    for dataset in (job.get("train::dataset"), job.get("validate::dataset")):
        earlier = earlier.with_fitted(dataset.hashes, (case.person for case in dataset.data))
    return earlier.model_dump(include={"fitted_on", "fitted_people"})


def settle_auto_settings(job: Job) -> None:
    if names := [name for name, value in (job.network_settings | job.method_settings).items() if value == "auto"]:
        survey = Survey(job.training_cases, job.limits, job.config, lambda: job.structures)
        own = job.config.get("auto", ())  # where a config knows better than the survey
        found = {name: job.get(f"auto::{name}") if name in own else getattr(survey, name) for name in names}
        job.set(**found)
        logger.info("Taken from the data: %s.", ", ".join(f"--{name} {value}" for name, value in found.items()))
