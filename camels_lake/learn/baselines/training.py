"""Training by Lightning: on a GPU if there is one, keeping the best epoch, and resumable."""

from __future__ import annotations

import copy
import logging
import math
import pickle
import signal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.warnings import PossibleUserWarning
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from camels_lake.errors import SourceError
from camels_lake.export.files import atomic_output
from camels_lake.learn.baselines.networks import Network
from camels_lake.learn.baselines.settings import Convolutional, Cyclic, GnnSettings, Training
from camels_lake.learn.loaders import GraphBatch, Loader

log = logging.getLogger("camels_lake.learn")


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's own random numbers as they were."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def shuffled(inputs: Tensor, labels: Tensor, batch: int) -> DataLoader:
    rows = TensorDataset(inputs, labels)
    sampler = BatchSampler(RandomSampler(rows), min(batch, len(rows)), drop_last=True)
    return DataLoader(rows, batch_size=None, sampler=sampler)


def in_order(inputs: Tensor, labels: Tensor, batch: int = 256) -> DataLoader:
    rows = TensorDataset(inputs, labels)
    return DataLoader(rows, batch_size=None, sampler=BatchSampler(range(len(rows)), batch, False))


def _parts(batch: Any) -> tuple[Any, Tensor]:
    """Inputs and labels."""
    return (batch, batch.y) if isinstance(batch, GraphBatch) else batch[:2]


class _Epochs:
    """Batches whose order and dropout follow from the epoch, so that resuming changes nothing."""

    def __init__(self, batches: Loader | DataLoader, lesson: TrainingModule) -> None:
        self.batches, self.lesson = batches, lesson

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        epoch = self.lesson.current_epoch
        torch.manual_seed(self.lesson.settings.seed + 1_000_003 * (epoch + 1))
        if isinstance(self.batches, Loader):
            self.batches.epoch = epoch
        yield from self.batches


class TrainingModule(pl.LightningModule):
    """Holds the best weights so far beside the present ones, so that one checkpoint has both."""

    best_loss: Tensor
    best_epoch: Tensor

    def __init__(self, network: Network, settings: Training, title: str) -> None:
        super().__init__()
        self.network, self.settings, self.title = network, settings, title
        self.best = copy.deepcopy(network).requires_grad_(False)
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self.register_buffer("best_epoch", torch.tensor(-1))
        self.terms: list[Tensor] = []

    def configure_optimizers(self) -> Any:
        settings = self.settings
        # AdamW would not feel decays as small as those that were published for graphs.
        method = torch.optim.Adam if isinstance(settings, GnnSettings) else torch.optim.AdamW
        optimizer = method(
            self.network.parameters(),
            settings.rate,
            betas=(0.5 if isinstance(settings, Convolutional) else 0.9, 0.999),
            weight_decay=settings.decay,
            fused=True,
        )
        if not isinstance(settings, Cyclic):
            return optimizer
        cycle = torch.optim.lr_scheduler.CyclicLR(
            optimizer, settings.lowest_rate, settings.rate, settings.cycle, cycle_momentum=False
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    def training_step(self, batch: Any) -> Tensor:
        return self.network.loss(self.network.terms(*_parts(batch)))

    def validation_step(self, batch: Any) -> None:
        self.terms.append(self.network.terms(*_parts(batch)))

    def on_validation_epoch_end(self) -> None:
        loss, self.terms = self.network.loss(torch.cat(self.terms)), []
        epoch = 0 if self.trainer.sanity_checking else self.current_epoch + 1
        if loss < self.best_loss:
            self.best.load_state_dict(self.network.state_dict())
            self.best_loss.fill_(loss)
            self.best_epoch.fill_(epoch)
        log.info(
            "%s, epoch %d: validation loss %.3f, best %.3f", self.title, epoch, loss, self.best_loss
        )
        self._stop_if_stuck(epoch)

    def on_train_start(self) -> None:
        self._stop_if_stuck(self.current_epoch)  # the checkpoint may be that of the last epoch

    def _stop_if_stuck(self, epoch: int) -> None:
        self.trainer.should_stop = bool(epoch - self.best_epoch >= self.settings.patience)


@contextmanager
def quiet(*libraries: str) -> Iterator[None]:
    """Without the tips and notes of these libraries, which are for those who call them."""
    levels = {logger: logger.level for logger in map(logging.getLogger, libraries)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # from torch to Lightning
        for logger in levels:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


class _WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own go by way of the temporary folder, so a kill can leave half of one."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with atomic_output(Path(path), overwrite=True) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)


def _check_readable(checkpoint: Path) -> None:
    try:
        torch.load(checkpoint, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise SourceError(
            f"{checkpoint} is damaged, or holds more than numbers. Delete it to start afresh."
        ) from error


def fit(
    network: Network,
    training: Loader | DataLoader,
    validation: Iterable,
    settings: Training,
    checkpoint: Path,
) -> float:
    """Train `network` in place, from `checkpoint` if that exists. Returns its validation loss.

    The untrained network competes too, so one that learns nothing stays at the prior.
    """
    lesson = TrainingModule(network, settings, checkpoint.stem)
    saving = ModelCheckpoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False)
    if resumed := checkpoint.exists():
        _check_readable(checkpoint)
    with quiet("pytorch_lightning", "lightning_fabric"):
        trainer = pl.Trainer(
            accelerator=device().type,
            devices=1,
            # One process, even inside a Slurm job.
            plugins=[LightningEnvironment(), _WholeCheckpoints()],
            max_epochs=settings.epochs,
            num_sanity_val_steps=0 if resumed else -1,
            gradient_clip_val=5.0,
            callbacks=[saving],
            inference_mode=False,  # GPyTorch keeps tensors from validation for training
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = checkpoint if resumed else None
        batches = _Epochs(training, lesson)
        try:
            trainer.fit(lesson, batches, validation, ckpt_path=start, weights_only=True)
        except SystemExit:  # Lightning's answer to Ctrl-C, and, with a status of 0, to SIGTERM
            if not trainer.received_sigterm:
                raise KeyboardInterrupt from None
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM)
    network.load_state_dict(lesson.best.state_dict())
    network.eval()
    return float(lesson.best_loss)


@torch.no_grad()
def posterior(network: Network, batches: Iterable) -> Tensor:
    """`network.posterior` of every batch, joined."""
    network.to(device()).eval()
    moved = (move_data_to_device(_parts(batch)[0], device()) for batch in batches)
    return torch.cat([network.posterior(inputs).cpu() for inputs in moved])
