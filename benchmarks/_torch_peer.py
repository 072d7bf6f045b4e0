"""The CNN of `cl.models` in PyTorch, with the same weights."""

from typing import Any

import numpy as np
import torch
from torch import nn


class ChannelsLast(nn.Module):
    """Flatten in the order that the JAX model does. It copies nothing in the channels-last format."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def torch_cnn(trainable: dict[str, Any]) -> nn.Sequential:
    def filled(layer: nn.Module, weights: dict[str, Any], axes: tuple[int, ...]) -> nn.Module:
        kernel, bias = np.array(weights["kernel"]).transpose(axes), np.array(weights["bias"])
        layer.load_state_dict({"weight": torch.from_numpy(kernel), "bias": torch.from_numpy(bias)})
        return layer

    layers: list[nn.Module] = []
    for weights in trainable["convolutions"].values():
        conv = nn.Conv2d(*weights["kernel"].shape[2:], kernel_size=5)
        # Pooling before the ReLU gives the same result for a quarter of the work, as it does in ours.
        layers += [filled(conv, weights, (3, 2, 0, 1)), nn.MaxPool2d(2), nn.ReLU(inplace=True)]
    hidden, last = (
        filled(nn.Linear(*w["kernel"].shape), w, (1, 0)) for w in trainable["head"]["layers"].values()
    )
    return nn.Sequential(*layers, ChannelsLast(), hidden, nn.ReLU(inplace=True), last)


def as_torch(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)
