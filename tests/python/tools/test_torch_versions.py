"""What happens on a torch that wholestep does not know."""

import pytest
from support.processes import run_python

TRAINING = """
    import wholestep
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    @wholestep.compile(fullgraph=True)
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    for _ in range(4):
        step()
    print(weight.tolist(), wholestep.stats(step).graphs, "not supported" in wholestep.explain(step))
"""


@pytest.mark.parametrize(
    "change",
    [
        "del torch._C._storage_Use_Count",
        "torch.__version__ = '3.0.0'; torch._C._increment_version = lambda tensors, reason: None",
    ],
    ids=["a name has gone", "a name means something else"],
)
def test_a_torch_with_other_internals_gets_one_warning_and_eager(change):
    result = run_python(f"\n    import torch, torch._dynamo; {change}{TRAINING}")
    assert result.stdout == "[0.0, 0.0, 0.0] 0 True\n"
    assert result.stderr.count("RuntimeWarning: wholestep: every step will run eagerly") == 1


def test_a_newer_torch_with_the_same_internals_is_compiled():
    result = run_python(f"\n    import torch; torch.__version__ = '3.0.0a0+git1'{TRAINING}")
    assert result.stdout == "[0.0, 0.0, 0.0] 1 False\n"
    assert "wholestep" not in result.stderr
