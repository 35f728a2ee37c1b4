"""Runs torch code that was written for a GPU on a machine's CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class OffTheGpu(TorchFunctionMode):  # type: ignore[misc]
    """Puts on another device what code asks to have on CUDA."""

    def __init__(self, device: str = "cpu", claims_cuda: bool = False) -> None:
        super().__init__()
        self._device, self._claims_cuda = torch.device(device), claims_cuda

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._claims_cuda and getattr(function, "__self__", None) is torch.Tensor.is_cuda:
            return True
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if function is torch.Tensor.to:
            args = map(self._replaced, args)
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": self._replaced(kwargs["device"])}
        return function(*args, **(kwargs or {}))

    def _replaced(self, value: Any) -> Any:
        is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self._device if is_cuda else value
