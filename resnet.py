"""A frozen ResNet-50 for x86 CPUs: torchvision's function, with fewer multiplications and passes over memory.

Batch norms are folded into the convolutions, which run on oneDNN with their additions and ReLUs inside. Those reach
the CPU's peak, so the 3 x 3 ones go further by Winograd's F(2 x 2, 3 x 3): 16 products for four outputs, not 36.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

# Along one axis, two outputs are FROM_TILE @ ((TO_TILE @ four inputs) * (KERNEL_TO_TILE @ three weights)).
TO_TILE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
KERNEL_TO_TILE = torch.tensor([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
FROM_TILE = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
BIAS_CELL = 5  # of a tile's 16, the one that is added once to each output
EARLY_PIXELS = 4 * 224 * 224
Layer = Callable[..., Tensor]


class FrozenResNet(nn.Module):
    """Reads `network` and never changes it. A layer is prepared when it first meets a size of image."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype, self.width = network, dtype, network.width
        self.layers: dict[tuple[nn.Module, torch.Size], Layer] = {}

    def forward(self, images: Tensor) -> Tensor:
        # Early layers have large activations, which stay in cache for a few images; late ones large weights, read once for all.
        few = images.split(max(1, EARLY_PIXELS // images[0, 0].numel()))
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
            factor = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight, bias = conv.weight * factor[:, None, None, None], norm.bias - norm.running_mean * factor
            if (conv.kernel_size, conv.stride) == ((3, 3), (1, 1)) and _tiles_pay(x):
                self.layers[key] = _winograd(weight, bias, x)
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


def _tiles_pay(x: Tensor) -> bool:
    """With few channels, or with AMX's far faster products, the transforms cost what they save."""
    return x.shape[1] >= 128 and min(x.shape[2:]) >= 4 and not (x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())


def _winograd(weight: Tensor, bias: Tensor, like: Tensor) -> Layer:
    """Each of a tile's 16 cells is one group of a 1 x 1 convolution."""

    def tiles_of(x: Tensor) -> Tensor:
        cells = _transforms(len(x), *x.shape[2:], x.dtype)[0](x.movedim(1, 3).flatten(0, 2))
        return cells.view(len(x), -1, 1, 16 * x.shape[1]).movedim(3, 1)

    cell_weights = torch.kron(KERNEL_TO_TILE, KERNEL_TO_TILE) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    cell_biases = torch.eye(16)[BIAS_CELL, :, None] * bias
    multiply = _direct(cell_weights.view(-1, like.shape[1], 1, 1), cell_biases.flatten(), tiles_of(like))

    def convolve(x: Tensor) -> Tensor:
        products = multiply(tiles_of(x), "none").movedim(1, 3).reshape(-1, len(bias))
        return _transforms(len(x), *x.shape[2:], x.dtype)[1](products).relu_().view(len(x), *x.shape[2:], -1).movedim(3, 1)

    return convolve


@functools.lru_cache(64)
def _transforms(images: int, height: int, width: int, dtype: torch.dtype) -> tuple[Layer, Layer]:
    """From pixels to tile cells and back, both with channels last. `embedding_bag` is torch's fast sparse product."""

    def along(size: int) -> tuple[Any, Any]:
        tiles = (size + 1) // 2
        windows = np.arange(-1, 3) + 2 * np.arange(tiles)[:, None]  # positions outside the image match nothing: the padding
        into = TO_TILE @ (windows[..., None] == np.arange(size))
        return into.reshape(-1, size), np.kron(np.eye(tiles), FROM_TILE)[:size]

    def product(matrix: Any) -> Layer:
        ids, offsets, signs = map(torch.tensor, (matrix.indices, matrix.indptr[:-1], matrix.data))
        return functools.partial(F.embedding_bag, ids, offsets=offsets, mode="sum", per_sample_weights=signs.to(dtype))

    into, back = (
        sparse.kron(sparse.eye_array(images), sparse.kron(down, across, "csr"), "csr")
        for down, across in zip(along(height), along(width), strict=True)
    )
    tile_by_tile = np.arange(into.shape[0]).reshape(-1, 4, (width + 1) // 2, 4).swapaxes(1, 2).ravel()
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
