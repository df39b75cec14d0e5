"""Says which delegated operators can raise for some values of arguments that they accepted in learning."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from wholestep.torch_internals import Operator, operator_name

# These compute something from any floating-point values. Whatever is not known to, is taken to raise.
_TOTAL = re.compile(
    "conv|pool|attention|transformer|norm|upsample|grid_sampler|pad|im2col|col2im|unfold|shuffle|rnn|lstm|gru"
    "|sort|topk|median|kthvalue|mode|cum|dist|mm|softmax|solve_triangular|cross$|_fft_|special_|_foreach_|_fused_"
)
_CHECKED_ON_THE_HOST = re.compile("linalg|cholesky|assert_(?!async)|hist|quantile")


def can_fail(operator: Operator, tensors: Sequence[Tensor]) -> bool:
    name = operator_name(operator)[1]
    if any(tensor.is_cuda for tensor in tensors):  # where the rest assert on the device
        return bool(_CHECKED_ON_THE_HOST.search(name))
    if "backward" in name and "linalg" not in name:  # its forward has seen the same indices
        return False
    if name in ("sort", "topk"):
        return False
    is_total = torch.Tag.pointwise in operator.tags or _TOTAL.search(name)
    return not (
        is_total and all(x.is_floating_point() or x.is_complex() or x.dtype == torch.bool for x in tensors)
    )
