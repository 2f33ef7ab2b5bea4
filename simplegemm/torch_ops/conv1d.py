"""GPT-2's linear layer, whose weight is K x N. Imported only if transformers already is."""

from torch import Tensor
from transformers import pytorch_utils

from . import switched
from .autograd import autocast, linear


class Conv1D(switched.Switched, pytorch_utils.Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        if switched.batch_invariant:
            return super().forward(x)
        # Autocast keeps its copy of a parameter, but not of a view of one.
        return linear(x, autocast(self.weight).t(), self.bias, precision=self.precision)
