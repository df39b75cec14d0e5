"""Runs a program eagerly and compiled, and finds the first thing that a user would see differ."""

import math
import types
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import wholestep

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
NOISY_RUNS = 8
# These round. The second kind also cancels inside, so its noise is as large as its operand's last bits.
ROUNDED = """add sub rsub mul div pow exp log log1p sqrt rsqrt reciprocal sin cos tanh sigmoid erf gelu silu
    elu softplus lerp addcmul addcdiv prod atan2 linalg_vector_norm _softmax"""
CANCELLING = "sum mean mm bmm addmm mv dot var cumsum logsumexp softmax _norm backward convolution attention"


class Noise(TorchDispatchMode):
    """Stands in for a correct compiler that rounds differently."""

    rounded = frozenset(ROUNDED.split())

    def __init__(self, seed, strength=1):
        super().__init__()
        self.strength = strength
        self.generator = torch.Generator().manual_seed(seed)

    def wrap(self, step):
        def noisy(*arguments):
            with self:
                return step(*arguments)

        return noisy

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__.rstrip("_")
        cancels = any(part in name for part in CANCELLING.split()) and not name.startswith(
            ("select", "slice")
        )
        if name not in self.rounded and not cancels:
            return results
        floats = [t for t in args if isinstance(t, torch.Tensor) and t.is_floating_point() and t.numel()]
        floor = float(floats[0].nan_to_num(0, 0, 0).abs().max()) if cancels and floats else 0
        for result in results if isinstance(results, tuple) else [results]:
            if isinstance(result, torch.Tensor) and result.is_floating_point() and 0 not in result.stride():
                wobble = torch.randn(result.shape, generator=self.generator, dtype=torch.float64)
                size = result.nan_to_num(0, 0, 0).abs().double() + floor
                result.data.add_(self.strength * wobble * size * torch.finfo(result.dtype).eps)
        return results


class Observer:
    """Collects, under a description of each, everything that can be seen after each call."""

    def __init__(self):
        self.seen, self.results = {}, []
        self.versions = {}

    def __call__(self, function, *arguments, names):
        result = None
        try:
            result = function(*arguments)
        except Exception as error:
            self.seen[f"call {len(self.results)}: exception"] = Raised(error)
        else:
            self.seen[f"call {len(self.results)}: exception"] = Raised(None)
        when = f"call {len(self.results)}: "
        self.results.append(result)
        self.objects, self.storages, self.gradients = {}, {}, {}
        for name, value in sorted(names.items()):
            if name != "result":
                self.look(when + name, value)
        self.look(when + "result", result)
        self.look(when + "previous result", self.results[-2:-1])
        self.seen[when + "grad mode"] = torch.is_grad_enabled()
        self.seen[when + "generator"] = hash(torch.get_rng_state().numpy().tobytes())
        return result

    def look(self, at, value):
        if isinstance(value, torch.Tensor):
            self.look_at_tensor(at, value)
        elif isinstance(value, torch.nn.Module):
            self.look(at, dict([*value.named_parameters(), *value.named_buffers()]))
        elif isinstance(value, torch.optim.Optimizer):
            self.look(at, value.state_dict()["state"])
            self.look(at + ".lr", [group["lr"] for group in value.param_groups])
        elif isinstance(value, types.SimpleNamespace):
            self.look(at, vars(value))
        elif isinstance(value, dict | list | tuple):
            items = dict(value if isinstance(value, dict) else enumerate(value))
            self.seen[at + " keys"] = list(items)
            for key, item in items.items():
                self.look(f"{at}[{key!r}]", item)
        elif isinstance(value, type) or not callable(value):
            self.seen[at] = value

    def look_at_tensor(self, at, tensor):
        name = at.partition(": ")[2]
        self.seen[at + " identity"] = first = self.objects.setdefault(id(tensor), (name, tensor))[0]
        if first != name:
            return
        self.seen[at + " type"] = type(tensor), tensor.dtype, tuple(tensor.shape)
        self.seen[at + " requires_grad, is_leaf"] = tensor.requires_grad, tensor.is_leaf
        self.seen[at + " values"] = tensor.detach().clone()
        if tensor.numel():
            self.seen[at + " strides"] = [
                s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1
            ]
            self.seen[at + " storage"] = self.place_of(tensor, name)
        if name in ("w0", "w1", "w2", "buffer"):
            self.seen[at + " version moved"] = tensor._version != self.versions.get(name, 0)
            self.versions[name] = tensor._version
        if tensor.is_leaf or tensor.retains_grad:
            self.look(at + ".grad", tensor.grad)

    def place_of(self, tensor, name):
        """Whose memory it is in, and where.

        Eager may keep a slice of a larger gradient as a `.grad`. Nothing else is left in that storage but
        other slices, so such a gradient is taken to own just its elements.
        """
        start, storage = tensor.data_ptr(), tensor.untyped_storage().data_ptr()
        for owner, span in self.gradients.items():
            if start in span:
                return owner, (start - span.start) // tensor.element_size()
        if name.endswith(".grad") and storage not in self.storages:
            self.gradients[name] = range(start, start + tensor.nbytes)
            return name, 0
        return self.storages.setdefault(storage, name), tensor.storage_offset()


class Raised:
    """Equal when the types are. The message only helps the reader."""

    def __init__(self, error):
        self.kind, self.text = type(error), repr(error)[:300]

    def __eq__(self, other):
        return isinstance(other, Raised) and self.kind is other.kind

    def __repr__(self):
        return self.text


def observe(program, jit):
    observer = Observer()
    torch.default_generator.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program(jit, observer)
        observer.seen["the end: exception"] = Raised(None)
    except Exception as error:
        observer.seen["the end: exception"] = Raised(error)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
    return observer.seen


def agree(want, got, tolerance):
    if type(want) is not type(got):
        return False
    if isinstance(want, float):
        want, got = torch.tensor([want, got], dtype=torch.float64)
    if not isinstance(want, torch.Tensor):
        return want == got
    if want.shape != got.shape or want.dtype != got.dtype:
        return False
    if torch.equal(want, got):
        return True
    if not want.is_floating_point():
        return False
    scale = max(float(want.nan_to_num(0, 0, 0).abs().max()), 0.01)
    return torch.allclose(want.double(), got.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


def tolerance_for(source):
    """That of the least precise type in the program."""
    dtype = torch.float64 if "float64" in source and ".float()" not in source else torch.float32
    return TOLERANCES[torch.bfloat16 if "bfloat16" in source else torch.half if "half" in source else dtype]


def difference(program, source, jit=wholestep.compile, noisy_runs=NOISY_RUNS):
    """Describes the first difference that rounding does not explain, or returns None."""
    tolerance = tolerance_for(source)
    want, got = observe(program, lambda step: step), observe(program, jit)
    differing = [at for at in want if not agree(want[at], got.get(at, math.nan), tolerance)]
    # Any dispatch mode changes a few things, so noise is measured from a run under one that adds none.
    calm = observe(program, Noise(0, strength=0).wrap) if differing and noisy_runs else {}
    for seed in range(noisy_runs):
        noisy = observe(program, Noise(seed).wrap) if differing else {}
        differing = [at for at in differing if agree(calm.get(at), noisy.get(at), tolerance / 10)]
    return next((f"{at}\n  eager {want[at]}\n  got   {got.get(at)}" for at in differing), None)
