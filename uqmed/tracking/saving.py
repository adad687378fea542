"""A model in MLflow's format."""

from pathlib import Path

import pandas as pd
from mlflow import pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from uqmed.tracking.entities import PackedModel


def save_model(model: PackedModel, folder: Path, run_id: str, model_id: str) -> None:
    """With a loader module nothing is pickled, and with a signature and requirements MLflow does not run the model."""
    inputs, outputs = (
        Schema([ColSpec(column.kind, column.name, column.required) for column in columns])
        for columns in (model.inputs, model.outputs)
    )
    options = ParamSchema([ParamSpec(name, "string", default) for name, default in model.options.items()])
    pyfunc.save_model(
        str(folder),
        loader_module=model.loader,
        mlflow_model=(described := Model(run_id=run_id, model_id=model_id, model_uuid=model_id)),
        signature=ModelSignature(inputs, outputs, options),
        input_example=pd.DataFrame([model.example]),
        model_config=dict(model.loading_options),
        pip_requirements=list(model.requirements),
        uv_project_path=folder,  # or it would copy a pyproject.toml from the working directory
    )
    model.write(folder)
    described.model_size_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    described.save(folder / "MLmodel")
