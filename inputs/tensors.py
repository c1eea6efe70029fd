"""A model's inputs, served by row number: vectors, a table's rows, images or tokens.

`take` gets rows as (runs, examples); one run's rows may stand for all runs of a stack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.hardware import CPU, send
from inputs.image_files import ImageFiles
from methods import Array, starts

MOST_CELLS_KEPT = 2**26  # of a table's vectors: 256 MB


class Ragged(NamedTuple):
    """The token ids of several texts end to end, and each text's length."""

    ids: Array
    lengths: Array


class Vectors:
    def __init__(self, values: Array, device: torch.device) -> None:
        self.values, self.rows_device = torch.from_numpy(values).to(device), device
        self.shape = values.shape[1:]

    def take(self, rows: Tensor) -> Tensor:
        return self.values.index_select(0, rows.view(-1)).view(*rows.shape, -1)

    def take_mixed(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each example is the sum of two consecutive rows, with `weights` (runs, examples, 2)."""
        pairs, shares = rows.view(-1, 2), weights.view(-1, 2)
        mixed = F.embedding_bag(pairs, self.values, mode="sum", per_sample_weights=shares)
        return mixed.view(*weights.shape[:2], -1)

    def span(self, start: int, stop: int) -> Tensor:
        return self.values[None, start:stop]

    def sketch(self, rows: Array) -> Tensor:
        """Vectors whose distances stand for the distances between these inputs."""
        return self.values[rows].cpu()


class Features(NamedTuple):
    """How a table's rows widen into vectors. The arrays have an entry per feature of a number."""

    width: int
    position: Array  # in the vector
    source: Array  # the column of numbers
    step: Array  # its bin


class Table:
    """Vectors that are made when they are needed, as all of them at once may not fit in memory.

    A code is the position of a 1, or -1 for none. With `scaling` the vectors are standardised.
    Without it each number is a place among bins, and a feature says how much of one bin lies below.
    """

    def __init__(
        self,
        numbers: Array,
        codes: Array,
        features: Features,
        scaling: Sequence[list[float]] | None,
        device: torch.device,
    ) -> None:
        self.rows_device, self.shape = device, (features.width,)
        self.numbers, self.codes = (torch.from_numpy(one).to(device) for one in (numbers, codes))
        self.position, self.source, self.step = (
            torch.tensor(one, device=device)
            for one in (features.position, features.source, features.step)
        )
        self.binned, self.blank = scaling is None, torch.zeros(features.width, device=device)
        if scaling:
            mean, deviation = torch.tensor(scaling, device=device)
            self.numbers = (self.numbers - mean[self.position]) / deviation[self.position]
            self.blank = -mean
        self.made = None
        if len(numbers) * features.width <= MOST_CELLS_KEPT:
            self.made = Vectors(self.span(0, len(numbers))[0].cpu().numpy(), device)

    def take(self, rows: Tensor) -> Tensor:
        if self.made:
            return self.made.take(rows)
        return self._widen(rows.flatten()).unflatten(0, rows.shape)

    def take_mixed(self, rows: Tensor, weights: Tensor) -> Tensor:
        if self.made:
            return self.made.take_mixed(rows, weights)
        return (self.take(rows).unflatten(1, (-1, 2)) * weights[..., None]).sum(2)

    def span(self, start: int, stop: int) -> Tensor:
        return self.made.span(start, stop) if self.made else self._widen(slice(start, stop))[None]

    def sketch(self, rows: Array) -> Tensor:
        return self.take(torch.as_tensor(rows, device=self.rows_device)[None])[0].cpu()

    def _widen(self, rows: Tensor | slice) -> Tensor:
        numbers, codes = self.numbers[rows], self.codes[rows].long()
        if self.binned:
            numbers = numbers[:, self.source].sub_(self.step).clamp_(0, 1).sub_(0.5)
        vectors = self.blank.repeat(len(codes), 1).index_copy_(1, self.position, numbers)
        return vectors.scatter_add_(1, codes.clamp(min=0), (codes >= 0).float())


class Coded(NamedTuple):
    """Vectors, and for each the levels of its large categories with their weights."""

    vectors: Tensor
    levels: Tensor
    weights: Tensor


class CodedTable:
    """A table whose large categories are looked up. Its shape is (features, levels)."""

    def __init__(self, table: Table, levels: Array, count: int) -> None:
        self.table, self.rows_device = table, table.rows_device
        self.shape = (*table.shape, count)
        self.levels = torch.from_numpy(levels).to(self.rows_device)

    def take(self, rows: Tensor) -> Coded:
        return Coded(self.table.take(rows), *self._levels_of(rows))

    def _levels_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Their levels, and a weight of 0 for each that is unknown."""
        levels = self.levels.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return levels.clamp(min=0), (levels >= 0).float()

    def take_mixed(self, rows: Tensor, weights: Tensor) -> Coded:
        levels, known = self._levels_of(rows.view_as(weights))
        shares = known * weights[..., None]
        vectors = self.table.take_mixed(rows, weights)
        return Coded(vectors, levels.flatten(2), shares.flatten(2))

    def span(self, start: int, stop: int) -> Coded:
        rows = torch.arange(start, stop, device=self.rows_device)
        return Coded(self.table.span(start, stop), *self._levels_of(rows[None]))

    def sketch(self, rows: Array) -> Tensor:
        levels, known = self._levels_of(torch.as_tensor(rows, device=self.rows_device))
        counts = torch.zeros(len(rows), 512).scatter_add_(1, levels.cpu().long() % 512, known.cpu())
        return torch.cat([self.table.sketch(rows), counts], dim=1)


class Images:
    """Channels come last, which is what the convolutions run fastest on.

    No `mean` standardises each image.
    """

    def __init__(
        self,
        pixels: Array | ImageFiles,
        mean: list[float] | None,
        std: list[float] | None,
        device: torch.device,
        thumbnails: Images | None = None,
    ) -> None:
        self.streamed = isinstance(pixels, ImageFiles | np.memmap)
        self.pixels = pixels if self.streamed else torch.as_tensor(pixels).to(device)
        self.shape, self.device, self.thumbnails = pixels.shape[1:], device, thumbnails
        self.rows_device = CPU if self.streamed else device
        # Expanded to an image's size, because broadcasting over three channels is slow.
        self.mean, self.std = (
            None
            if values is None
            else torch.tensor(values, device=device).expand(self.shape).contiguous()
            for values in (mean, std)
        )

    def take(self, rows: Tensor) -> Tensor:
        if isinstance(self.pixels, Tensor):
            images = self.pixels.index_select(0, rows.flatten()).float()
        else:
            images = send(self.pixels[rows.flatten().numpy()], self.device).float()
        mean, std = self.mean, self.std
        if mean is None or std is None:
            std, mean = torch.std_mean(images, (1, 2), keepdim=True)
            std = torch.where(std > 0, std, 1)
        return images.sub_(mean).div_(std).unflatten(0, rows.shape)

    def span(self, start: int, stop: int) -> Tensor:
        return self.take(torch.arange(start, stop, device=self.rows_device)[None])

    def sketch(self, rows: Array) -> Tensor:
        source = self.thumbnails or self
        side, shrunk = min(16, source.shape[0]), []
        for chunk in torch.as_tensor(rows).to(source.rows_device).split(64):
            images = source.take(chunk[None])[0].movedim(3, 1)
            shrunk.append(F.adaptive_avg_pool2d(images, side).flatten(1).cpu())
        return torch.cat(shrunk)


def augment(images: Tensor, kind: str, draws: Tensor) -> Tensor:
    """Shifts each image by up to a 14th of its size, or turns and mirrors it.

    `draws` has three uniforms an image.
    """
    height, width, channels = images.shape[-3:]
    first, second, third = draws[..., None, None].unbind(2)
    y = torch.arange(height, device=images.device)[:, None]
    x = torch.arange(width, device=images.device)
    if kind == "shift":
        reach = max(1, height // 14)
        y = (y + (first * (2 * reach + 1)).long() - reach).clamp(0, height - 1)
        x = (x + (second * (2 * reach + 1)).long() - reach).clamp(0, width - 1)
    else:
        y = torch.where(first < 0.5, y, height - 1 - y)
        x = torch.where(second < 0.5, x, width - 1 - x)
        if height == width:
            y, x = torch.where(third < 0.5, y, x), torch.where(third < 0.5, x, y)
    source = (y * width + x).flatten(2)[..., None].expand(-1, -1, -1, channels)
    return images.flatten(2, 3).gather(2, source).view(images.shape)


class Tokens:
    rows_device = CPU

    def __init__(self, texts: Ragged, vocabulary_size: int = 0) -> None:
        self.texts, self.first = texts, starts(texts.lengths)
        self.shape = (vocabulary_size,)

    def take(self, rows: Tensor) -> Ragged:
        chosen = rows.flatten().numpy()
        lengths = self.texts.lengths[chosen]
        moves = np.repeat(self.first[chosen] - starts(lengths), lengths)
        return Ragged(self.texts.ids[moves + np.arange(len(moves))], lengths)

    def span(self, start: int, stop: int) -> Ragged:
        first, lengths = self.first[start], self.texts.lengths[start:stop]
        return Ragged(self.texts.ids[first : first + lengths.sum()], lengths)

    def sketch(self, rows: Array) -> Tensor:
        ids, lengths = self.take(torch.as_tensor(rows))
        text = np.repeat(np.arange(len(rows)), lengths)
        counts = np.bincount(text * 512 + ids % 512, minlength=512 * len(rows))
        return F.normalize(torch.from_numpy(counts).float().view(-1, 512))


Inputs = Vectors | Table | CodedTable | Images | Tokens
