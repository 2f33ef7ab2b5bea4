"""GPT-2's linear layer, whose weight is K x N. Imported only if transformers already is."""

from torch import Tensor
from transformers import pytorch_utils

from .autograd import autocast, linear
from .switched import Switched


class Conv1D(Switched, pytorch_utils.Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        # Autocast keeps its copy of a parameter, but not of a view of one.
        return linear(x, autocast(self.weight).t(), self.bias, precision=self.precision)
