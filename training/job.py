"""What the runs of one comparison share, with its costly parts made only when they are needed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from common import hardware, results
from common.dataset import Dataset
from common.metrics import Scorer, too_small_notes
from common.options import Running
from common.settings import Run, Settings
from common.source_code import fingerprint
from common.splits import SPLITS
from inputs.prepare import Prepared, Preparer
from inputs.tensors import Inputs
from methods import CRITERIA, Array, GroupIndex
from models import Architecture
from training.corrections import CORRECTIONS
from training.objectives import definition


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    architecture: Architecture
    settings: Settings
    device: torch.device
    running: Running = Running()
    usual_mix: str | None = None
    ready: Prepared | None = None  # inputs that were prepared before
    probing: bool = False  # evaluations measure only the validation loss

    @cached_property
    def prepared(self) -> Prepared:
        """Encoding can take hours, so a finished grid never asks for this."""
        if self.ready:
            return self.ready
        hardware.configure()
        reads, cache_dir = self.architecture.reads, self.running.cache_dir
        return Preparer(self.settings, reads, self.device, cache_dir).fit(self.dataset)

    @property
    def inputs(self) -> Inputs:
        return self.prepared.inputs

    @cached_property
    def index(self) -> GroupIndex:
        return self.dataset.index_reading(self._training_vectors)

    def _training_vectors(self) -> Array:
        return self.inputs.sketch(np.arange(self.dataset.index.rows)).numpy()

    @cached_property
    def scorers(self) -> dict[str, Scorer]:
        held_out = np.unique(self.dataset.split)[1:]
        return {SPLITS[split]: Scorer(self.dataset, split) for split in held_out}

    def layouts(self) -> dict[str, Any]:
        return {split: scorer.layout() for split, scorer in self.scorers.items()}

    def notes(self) -> list[str]:
        return too_small_notes(self.layouts(), self.dataset.classes, self.dataset.scoring)

    @cached_property
    def comparison(self) -> dict[str, Any]:
        return results.comparison(self.dataset, self.settings)

    @property
    def model_code(self) -> dict[str, str]:
        return {f"model {self.architecture.name}": fingerprint(self.architecture.body)}

    def identity(self, run: Run) -> results.Record:
        method = run.method
        pieces = {f"loss {method.objective}": definition(method.objective)}
        for name in filter(None, (method.criterion, method.otherwise)):
            pieces[f"pairing function {name}"] = CRITERIA[name].function
        if method.correction:
            pieces[f"correction {method.correction}"] = CORRECTIONS[method.correction]
        code = self.model_code | {piece: fingerprint(item) for piece, item in pieces.items()}
        return results.identity(self.comparison, run, code)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker needs the prepared inputs, and not the raw ones."""
        made = {"prepared": self.prepared, "comparison": self.comparison}
        return self.__dict__ | made | {"dataset": replace(self.dataset, inputs=None)}
