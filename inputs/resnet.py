"""A frozen ResNet-50 for x86 CPUs: torchvision's function, with fewer passes over memory.

Batch norms are folded into the convolutions, which run on oneDNN with their additions and ReLUs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

EARLY_BYTES = 8 * 224**2  # of one channel of the images that go through the early layers together
Layer = Callable[..., Tensor]


class FrozenResNet(nn.Module):
    """Reads `network` and never changes it.

    A layer is prepared when it first meets a size of image.
    """

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype, self.width = network, dtype, network.width
        self.layers: dict[tuple[nn.Module, torch.Size], Layer] = {}

    def forward(self, images: Tensor) -> Tensor:
        # Early layers have large activations, which stay in cache for a few images; late ones large
        # weights, read once for all.
        few = images.split(max(1, EARLY_BYTES // (images[0, 0].numel() * self.dtype.itemsize)))
        x = torch.cat([self._early(part) for part in few])
        x = self._blocks([*self.network.layer3[1:], *self.network.layer4], x)
        return x.mean((2, 3), dtype=torch.float32)

    def _early(self, images: Tensor) -> Tensor:
        net, x = self.network, images.to(self.dtype).contiguous(memory_format=torch.channels_last)
        x = _max_pool(self._convolve(net.conv1, net.bn1, x))
        return self._blocks([*net.layer1, *net.layer2, *net.layer3[:1]], x)

    def _blocks(self, blocks: list[Any], x: Tensor) -> Tensor:
        for block in blocks:
            shortcut = x
            if block.downsample:
                conv, norm = block.downsample
                shortcut = self._convolve(conv, norm, x, activation="none")
            x = self._convolve(block.conv2, block.bn2, self._convolve(block.conv1, block.bn1, x))
            x = self._convolve(block.conv3, block.bn3, x, onto=shortcut)
        return x

    def _convolve(self, conv: Any, norm: Any, x: Tensor, **options: Any) -> Tensor:
        if (key := (conv, x.shape[2:])) not in self.layers:
            statistics = norm.running_mean, norm.running_var, norm.eps
            weight, bias = nn.utils.fuse_conv_bn_weights(
                conv.weight, None, *statistics, norm.weight, norm.bias
            )
            self.layers[key] = _fused(weight, bias, x, conv.padding, conv.stride)
        return self.layers[key](x, **options)


def _fused(weight: Tensor, bias: Tensor, like: Tensor, padding: Any, stride: Any) -> Layer:
    kernels, geometry = torch.ops.mkldnn, (padding, stride, (1, 1), 1)
    packed = kernels._reorder_convolution_weight(weight.to(like), *geometry, list(like.shape))
    layer = packed, bias.to(like), *geometry

    def convolve(x: Tensor, activation: str = "relu", onto: Tensor | None = None) -> Tensor:
        if onto is None:
            return kernels._convolution_pointwise(x, *layer, activation, [], "")
        return kernels._convolution_pointwise_.binary(
            onto, x, *layer, "add", 1.0, activation, [], ""
        )

    return convolve


def _max_pool(rectified: Tensor) -> Tensor:
    """3 x 3 with stride 2, an axis at a time.

    Floats that are not negative order as their bits do, which compare faster.
    """
    x = rectified.view(torch.int16 if rectified.itemsize == 2 else torch.int32)
    for _ in range(2):
        pooled, between = x[:, :, ::2].clone(), x[:, :, 1::2]
        pooled[:, :, : between.shape[2]].clamp_(min=between)
        pooled[:, :, 1:].clamp_(min=between[:, :, : pooled.shape[2] - 1])
        x = pooled.mT
    return x.view(rectified.dtype)
