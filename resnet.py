"""A frozen ResNet-50 for x86 CPUs: torchvision's function, with fewer multiplications and passes over memory.

Batch norms are folded into the convolutions, which run on oneDNN with their additions and ReLUs inside. Those reach
the CPU's peak, so the 3 x 3 ones go further by Winograd's method: 16 products for a tile of 2 x 2 outputs, not 36.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from methods import Array

EARLY_BYTES = 8 * 224**2  # of one channel of the images that go through the early layers together
Layer = Callable[..., Tensor]


class FrozenResNet(nn.Module):
    """Reads `network` and never changes it. A layer is prepared when it first meets a size of image."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype, self.width = network, dtype, network.width
        self.layers: dict[tuple[nn.Module, torch.Size], Layer] = {}

    def forward(self, images: Tensor) -> Tensor:
        # Early layers have large activations, which stay in cache for a few images; late ones large weights, read once for all.
        few = images.split(max(1, EARLY_BYTES // (images[0, 0].numel() * self.dtype.itemsize)))
        x = torch.cat([self._early(part) for part in few])
        return self._blocks([*self.network.layer3[1:], *self.network.layer4], x).mean((2, 3), dtype=torch.float32)

    def _early(self, images: Tensor) -> Tensor:
        net, x = self.network, images.to(self.dtype).contiguous(memory_format=torch.channels_last)
        return self._blocks([*net.layer1, *net.layer2, *net.layer3[:1]], _max_pool(self._convolve(net.conv1, net.bn1, x)))

    def _blocks(self, blocks: list[Any], x: Tensor) -> Tensor:
        for block in blocks:
            shortcut = self._convolve(block.downsample[0], block.downsample[1], x, activation="none") if block.downsample else x
            x = self._convolve(block.conv2, block.bn2, self._convolve(block.conv1, block.bn1, x))
            x = self._convolve(block.conv3, block.bn3, x, onto=shortcut)
        return x

    def _convolve(self, conv: Any, norm: Any, x: Tensor, **options: Any) -> Tensor:
        if (key := (conv, x.shape[2:])) not in self.layers:
            statistics = norm.running_mean, norm.running_var, norm.eps
            weight, bias = nn.utils.fuse_conv_bn_weights(conv.weight, None, *statistics, norm.weight, norm.bias)
            if (conv.kernel_size, conv.stride) == ((3, 3), (1, 1)) and (tile := _tile_side(x)):
                self.layers[key] = _winograd(weight, bias, x, tile)
            else:
                self.layers[key] = _direct(weight, bias, x, conv.padding, conv.stride)
        return self.layers[key](x, **options)


def _direct(weight: Tensor, bias: Tensor, like: Tensor, padding: Any = (0, 0), stride: Any = (1, 1)) -> Layer:
    kernels, geometry = torch.ops.mkldnn, (padding, stride, (1, 1), like.shape[1] // weight.shape[1])
    layer = kernels._reorder_convolution_weight(weight.to(like), *geometry, list(like.shape)), bias.to(like), *geometry

    def convolve(x: Tensor, activation: str = "relu", onto: Tensor | None = None) -> Tensor:
        if onto is None:
            return kernels._convolution_pointwise(x, *layer, activation, [], "")
        return kernels._convolution_pointwise_.binary(onto, x, *layer, "add", 1.0, activation, [], "")

    return convolve


def _tile_side(x: Tensor) -> int | None:
    """None where the transforms would cost what they save: with few channels, or beside AMX's far faster products."""
    side = min(x.shape[2:])
    if x.dtype == torch.float32 and side >= 24:  # larger tiles save more, but magnify rounding too much for bf16
        return 4
    amx = x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    return 2 if x.shape[1] >= 128 and side >= 4 and not amx else None


def _tile_matrices(tile: int) -> tuple[Array, Array, Array]:
    """Along one axis, outputs = back @ ((into @ inputs) * (kernel @ weights)): polynomials multiplied by their values."""

    def values(coefficients: int) -> Array:
        return np.vstack([np.vander([0, 1, -1, 2, -2][: tile + 1], coefficients, increasing=True), np.eye(coefficients)[-1]])

    return np.linalg.inv(values(tile + 2)).T.round(12), values(3), values(tile).T


def _winograd(weight: Tensor, bias: Tensor, like: Tensor, tile: int) -> Layer:
    """Each cell of a transformed tile is one group of a 1 x 1 convolution."""
    cells, kernel = (tile + 2) ** 2, torch.from_numpy(_tile_matrices(tile)[1]).float()

    def tiles_of(x: Tensor) -> Tensor:
        into, _ = _transforms(tile, len(x), *x.shape[2:], x.dtype)
        return into(x.movedim(1, 3).flatten(0, 2)).view(len(x), -1, 1, cells * x.shape[1]).movedim(3, 1)

    cell_weights = torch.kron(kernel, kernel) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    cell_biases = torch.eye(cells)[tile + 3, :, None] * bias  # cell (1, 1) is added once to each output
    multiply = _direct(cell_weights.view(-1, like.shape[1], 1, 1), cell_biases.flatten(), tiles_of(like))

    def convolve(x: Tensor) -> Tensor:
        _, back = _transforms(tile, len(x), *x.shape[2:], x.dtype)
        products = multiply(tiles_of(x), "none").movedim(1, 3).reshape(-1, len(bias))
        return back(products).relu_().view(len(x), *x.shape[2:], -1).movedim(3, 1)

    return convolve


@functools.lru_cache(64)
def _transforms(tile: int, images: int, height: int, width: int, dtype: torch.dtype) -> tuple[Layer, Layer]:
    """From pixels to tile cells and back, both with channels last. `embedding_bag` is torch's fast sparse product."""

    def along(size: int) -> tuple[Array, Array]:
        (into, _, back), first = _tile_matrices(tile), np.arange(0, size, tile)
        windows = first[:, None] + np.arange(-1, tile + 1)  # positions outside the image match nothing: the padding
        return (into @ (windows[..., None] == np.arange(size))).reshape(-1, size), np.kron(np.eye(len(first)), back)[:size]

    def product(matrix: Any) -> Layer:
        ids, offsets, factors = map(torch.tensor, (matrix.indices, matrix.indptr[:-1], matrix.data))
        return functools.partial(F.embedding_bag, ids, offsets=offsets, mode="sum", per_sample_weights=factors.to(dtype))

    into, back = (
        sparse.kron(sparse.eye_array(images), sparse.kron(down, across, "csr"), "csr")
        for down, across in zip(along(height), along(width), strict=True)
    )
    tile_by_tile = np.arange(into.shape[0]).reshape(-1, tile + 2, math.ceil(width / tile), tile + 2).swapaxes(1, 2).ravel()
    return product(into[tile_by_tile]), product(back[:, tile_by_tile])


def _max_pool(rectified: Tensor) -> Tensor:
    """3 x 3 with stride 2, an axis at a time. Floats that are not negative order as their bits do, which compare faster."""
    x = rectified.view(torch.int16 if rectified.itemsize == 2 else torch.int32)
    for _ in range(2):
        pooled, between = x[:, :, ::2].clone(), x[:, :, 1::2]
        pooled[:, :, : between.shape[2]].clamp_(min=between)
        pooled[:, :, 1:].clamp_(min=between[:, :, : pooled.shape[2] - 1])
        x = pooled.mT
    return x.view(rectified.dtype)
