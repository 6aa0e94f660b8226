"""Experiment trackers: TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from uuid import uuid4

from searchtune.settings.training import TrainSettings
from searchtune.types import Row
from searchtune.utils.files import write_text
from searchtune.utils.plugins import import_optional_module

type MetricsTracker = Callable[[int, Row], None]
"""Logs the scalar metrics of one step."""


@contextmanager
def open_trackers(output_directory: Path, settings: TrainSettings, first_step: int) -> Iterator[list[MetricsTracker]]:
    with ExitStack() as stack:
        trackers = []
        if "tensorboard" in settings.runtime.trackers:
            trackers.append(stack.enter_context(_open_tensorboard(output_directory, first_step)))
        if "wandb" in settings.runtime.trackers:
            trackers.append(stack.enter_context(_open_wandb(output_directory, settings)))
        yield trackers


@contextmanager
def _open_tensorboard(output_directory: Path, first_step: int) -> Iterator[MetricsTracker]:
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides the steps that a killed run logged after its last checkpoint.
    with SummaryWriter(output_directory / "tensorboard", purge_step=first_step) as writer:

        def log_scalars(step: int, scalars: Row) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log_scalars


@contextmanager
def _open_wandb(output_directory: Path, settings: TrainSettings) -> Iterator[MetricsTracker]:
    """The project, the account and offline mode come from wandb's environment variables."""
    wandb = import_optional_module("wandb", "wandb")
    run_id_file = output_directory / "wandb" / "run-id"
    if not run_id_file.exists():
        write_text(run_id_file, uuid4().hex[:16])
    run_name = "/".join(output_directory.resolve().parts[-2:])
    with wandb.init(id=run_id_file.read_text(), resume="allow", name=run_name, dir=output_directory) as run:
        run.config.update(settings.dump_all(), allow_val_change=True)
        # wandb's built-in step axis drops the steps that a resumed run repeats.
        run.define_metric("*", step_metric="step")
        yield lambda step, scalars: run.log({"step": step} | scalars)
