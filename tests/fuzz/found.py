"""Random programs that once differed from eager, as the search shrank them."""

import torch
from torch import nn


def program_foreach_writes_spoil_saved_tensors(jit, observe):
    w0 = nn.Parameter(torch.randn((3, 2)))
    buffer = torch.randn(*(3, 2), 2)[..., 1]

    def plain_step(x, y):
        buffer.relu_()
        v2 = w0 * buffer
        torch._foreach_mul_([buffer.detach()], 0.5)
        loss = v2.sin().mean() + w0.sin().mean()
        return [loss]

    step, result = jit(plain_step), None
    for call in range(5):
        x = torch.randn((3, 2))
        y = torch.randn((2,)[::-1]).permute(*reversed(range(len((2,)))))
        if call == 2:
            observe(lambda: sum(r.sum() for r in result or () if r is not None).backward(), names=locals())
        result = observe(step, x, y, names=locals())
