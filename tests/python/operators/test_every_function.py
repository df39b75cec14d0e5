"""PyTorch's own samples of all its functions and modules, native or not, with their gradients and errors."""

import copy
import functools
import random

import pytest
import torch
from support.eager import EXHAUSTIVE, run_both_ways
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPE = torch.float64
# The first three leave elements unset. The last is a known difference: its backward skips a check.
LEFT_OUT = "empty", "resize", "new_empty", "linalg.eig"


@pytest.fixture(autouse=True)
def interpreting(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")


def few(samples):
    samples = list(samples)
    return samples if EXHAUSTIVE else random.Random(0).sample(samples, min(len(samples), 1))


def step(function, arguments, parameters):
    """The function gets copies, whose values are still to be computed."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
    results = tree_leaves(function(*args, **kwargs))
    dense = [x.to_dense() for x in results if torch.is_tensor(x) and x.requires_grad]
    terms = [(x.cdouble() if x.is_complex() else x).abs().double().tanh().sum() for x in dense]
    leaves = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad] + parameters
    gradients = torch.autograd.grad(sum(terms), leaves, allow_unused=True) if terms and leaves else ()
    return results, gradients, [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]


def outcome(function, arguments, jit):
    function = copy.deepcopy(function)
    module = function if isinstance(function, torch.nn.Module) else torch.nn.Module()
    try:
        found = jit(step)(function, arguments, list(module.parameters()))
    except Exception as error:
        return type(error)
    return found, list(module.buffers())


def assert_all_agree(calls):
    problems = []
    for name, function, arguments in calls:
        if problem := run_both_ways(functools.partial(outcome, function, arguments)).difference(at=name):
            problems.append(problem)
    assert not problems, "\n".join(problems)


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def test_functions():
    def calls():
        for info in op_db:
            if DTYPE not in info.supported_dtypes("cpu") or info.name.startswith(LEFT_OUT):
                continue
            torch.default_generator.manual_seed(0)
            for sample in few(info.sample_inputs_func(info, "cpu", DTYPE, info.supports_autograd)):
                yield info.full_name, info.op, arguments_of(sample)
                if info.inplace_variant:
                    yield f"{info.full_name} in place", info.inplace_variant, arguments_of(sample)

    assert_all_agree(calls())


def test_bad_arguments():
    assert_all_agree(
        (info.full_name, info.op, arguments_of(bad.sample_input))
        for info in op_db
        if info.error_inputs_func
        for bad in few(info.error_inputs_func(info, "cpu"))
    )


def test_modules():
    def calls():
        for info in module_db:
            torch.default_generator.manual_seed(0)
            samples = info.module_inputs_func(info, "cpu", DTYPE, requires_grad=True, training=True)
            for sample in few(x for x in samples if x.forward_input):
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).to(DTYPE)
                yield info.name, module, (given.args, given.kwargs)

    assert_all_agree(calls())
