"""The training loop, run by Lightning: it uses a GPU if any, keeps the best epoch, and resumes."""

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
from camels_lake.learn.baselines.networks import BaselineModule
from camels_lake.learn.baselines.settings import (
    CnnSettings,
    CyclicRateSettings,
    GnnSettings,
    OptimiserSettings,
)
from camels_lake.learn.loaders import GraphBatch, Loader

log = logging.getLogger("camels_lake.learn")


def torch_device() -> torch.device:
    """Return the CUDA device if PyTorch finds one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def torch_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch's random numbers inside the block, and restore the caller's state after it."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def shuffled_batches(inputs: Tensor, labels: Tensor, batch_size: int) -> DataLoader:
    """Return a loader of (inputs, labels) in random order, which drops a short last batch."""
    rows = TensorDataset(inputs, labels)
    sampler = BatchSampler(RandomSampler(rows), min(batch_size, len(rows)), drop_last=True)
    return DataLoader(rows, batch_size=None, sampler=sampler)


def ordered_batches(inputs: Tensor, labels: Tensor, batch_size: int = 256) -> DataLoader:
    """Return a loader of (inputs, labels) that gives every row, in order."""
    rows = TensorDataset(inputs, labels)
    sampler = BatchSampler(range(len(rows)), batch_size, drop_last=False)
    return DataLoader(rows, batch_size=None, sampler=sampler)


def _inputs_and_labels(batch: Any) -> tuple[Any, Tensor]:
    """Return a batch's inputs and labels. For graphs, the inputs are the whole batch."""
    return (batch, batch.y) if isinstance(batch, GraphBatch) else batch[:2]


class TrainingModule(pl.LightningModule):
    """The wrapper through which Lightning trains a network, with early stopping.

    It keeps a copy of the best weights so far beside the current ones, so that one checkpoint has
    both. `settings` configure the optimiser and the stopping, and `title` names the network in the
    log.
    """

    best_loss: Tensor
    best_epoch: Tensor

    def __init__(self, network: BaselineModule, settings: OptimiserSettings, title: str) -> None:
        """Keep the network, and a frozen copy of it that will hold the best weights."""
        super().__init__()
        self.network, self.settings, self.title = network, settings, title
        self.best = copy.deepcopy(network).requires_grad_(False)
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self.register_buffer("best_epoch", torch.tensor(-1))
        self.validation_terms: list[Tensor] = []

    def configure_optimizers(self) -> Any:
        """Return the optimiser, with a cyclic schedule of its rate if the settings have one."""
        settings = self.settings
        # With AdamW, decays as small as those published for graphs would have no effect.
        method = torch.optim.Adam if isinstance(settings, GnnSettings) else torch.optim.AdamW
        optimizer = method(
            self.network.parameters(),
            settings.rate,
            betas=(0.5 if isinstance(settings, CnnSettings) else 0.9, 0.999),
            weight_decay=settings.decay,
            fused=True,
        )
        if not isinstance(settings, CyclicRateSettings):
            return optimizer
        cycle = torch.optim.lr_scheduler.CyclicLR(
            optimizer, settings.lowest_rate, settings.rate, settings.cycle, cycle_momentum=False
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    def training_step(self, batch: Any) -> Tensor:
        """Return the loss of one training batch."""
        return self.network.loss(self.network.terms(*_inputs_and_labels(batch)))

    def validation_step(self, batch: Any) -> None:
        """Collect one validation batch's terms, since the loss is not a mean over batches."""
        self.validation_terms.append(self.network.terms(*_inputs_and_labels(batch)))

    def on_validation_epoch_end(self) -> None:
        """Log the validation loss, keep the weights if they are the best, and stop if stalled."""
        loss = self.network.loss(torch.cat(self.validation_terms))
        self.validation_terms = []
        epoch = 0 if self.trainer.sanity_checking else self.current_epoch + 1
        if loss < self.best_loss:
            self.best.load_state_dict(self.network.state_dict())
            self.best_loss.fill_(loss)
            self.best_epoch.fill_(epoch)
        log.info(
            "%s, epoch %d: validation loss %.3f, best %.3f", self.title, epoch, loss, self.best_loss
        )
        self._stop_if_stalled(epoch)

    def on_train_start(self) -> None:
        """Stop at once if the checkpoint that training resumed from had already stalled."""
        self._stop_if_stalled(self.current_epoch)

    def _stop_if_stalled(self, epoch: int) -> None:
        """Tell Lightning to stop if the best epoch was `patience` or more epochs before `epoch`."""
        self.trainer.should_stop = bool(epoch - self.best_epoch >= self.settings.patience)


class _SeededEpochs:
    """Training batches whose order and dropout depend only on the seed and the epoch's number.

    So a training that is resumed ends with the same weights as one that was never stopped. This
    wraps `batches`, and takes the seed and the epoch's number from `module`.
    """

    def __init__(self, batches: "Loader | DataLoader", module: TrainingModule) -> None:
        self.batches, self.module = batches, module

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        """Seed PyTorch and the loader for the current epoch, and yield its batches."""
        epoch = self.module.current_epoch
        torch.manual_seed(self.module.settings.seed + 1_000_003 * (epoch + 1))
        if isinstance(self.batches, Loader):
            self.batches.epoch = epoch
        yield from self.batches


@contextmanager
def quiet_libraries(*libraries: str) -> Iterator[None]:
    """Hide these libraries' informational logs, and Lightning's tips, inside the block.

    Those messages are meant for people who call the libraries directly.
    """
    levels = {logger: logger.level for logger in map(logging.getLogger, libraries)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns Lightning
        for logger in levels:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


class _AtomicCheckpointIO(TorchCheckpointIO):
    """A Lightning plugin that makes each checkpoint appear whole or not at all.

    Lightning's own writer goes by way of the temporary folder, so a kill can leave half a file.
    """

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        """Write `checkpoint` beside `path`, and then rename it."""
        with atomic_output(Path(path), overwrite=True) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)


def _check_readable(checkpoint: Path) -> None:
    """Raise a SourceError if a checkpoint is damaged, or cannot be loaded without running code."""
    try:
        torch.load(checkpoint, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise SourceError(
            f"{checkpoint} is damaged, or contains more than numbers. Delete it to start again."
        ) from error


def fit(
    network: BaselineModule,
    training: "Loader | DataLoader",
    validation: Iterable,
    settings: OptimiserSettings,
    checkpoint: Path,
) -> float:
    """Train `network` in place, leave it with its best weights, and return their validation loss.

    `checkpoint` is written after each epoch, and training resumes from it if it exists. The
    untrained network counts as epoch 0, so one that learns nothing stays at the prior. This
    reseeds PyTorch's global generator. SIGTERM ends it with a SystemExit of status 143.
    """
    module = TrainingModule(network, settings, checkpoint.stem)
    saving = ModelCheckpoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False)
    resuming = checkpoint.exists()
    if resuming:
        _check_readable(checkpoint)
    with quiet_libraries("pytorch_lightning", "lightning_fabric"):
        trainer = pl.Trainer(
            accelerator=torch_device().type,
            devices=1,
            # LightningEnvironment keeps training in one process, even inside a Slurm job.
            plugins=[LightningEnvironment(), _AtomicCheckpointIO()],
            max_epochs=settings.epochs,
            num_sanity_val_steps=0 if resuming else -1,  # a full validation, which is epoch 0
            gradient_clip_val=5.0,
            callbacks=[saving],
            inference_mode=False,  # GPyTorch keeps tensors from validation for training
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = checkpoint if resuming else None
        batches = _SeededEpochs(training, module)
        try:
            trainer.fit(module, batches, validation, ckpt_path=start, weights_only=True)
        except SystemExit:  # Lightning exits on Ctrl-C, and with a status of 0 on SIGTERM
            if not trainer.received_sigterm:
                raise KeyboardInterrupt from None
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM)
    network.load_state_dict(module.best.state_dict())
    network.eval()
    return float(module.best_loss)


@torch.no_grad()
def predict_posterior(network: BaselineModule, batches: Iterable) -> Tensor:
    """Return `network.posterior` of all batches, joined over (sample, parameter, 4), on the CPU.

    The values are fractions of the prior ranges. The network is left in evaluation mode, and on
    the GPU if there is one.
    """
    device = torch_device()
    network.to(device).eval()
    all_inputs = (move_data_to_device(_inputs_and_labels(batch)[0], device) for batch in batches)
    return torch.cat([network.posterior(inputs).cpu() for inputs in all_inputs])
