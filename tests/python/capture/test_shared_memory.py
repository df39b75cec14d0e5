"""Memory that has another owner or another name: aliases, NumPy, DLPack, files and C extensions."""

import copy
import ctypes
import importlib.util
import io
import pickle
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from conformance.harness import state
from support.eager import agrees
from support.steps import calls, leaf
from torch import nn
from torch.autograd import Variable
from torch.utils.dlpack import to_dlpack

import wholestep


@agrees(breaks=0)
def test_legacy_constructors_and_parameters_alias_a_pending_tensor(jit):
    @jit
    def step(x):
        y = x * 2
        aliases = Variable(y), torch.Tensor(y), nn.Parameter(y), y.as_subclass(torch.Tensor)
        y.add_(1)
        return [alias.detach() + 1 for alias in aliases]

    return calls(step)


@agrees()
def test_set_rebinds_to_a_pending_tensor(jit):
    return calls(jit(lambda x: torch.empty(0).set_(x.exp()) + 1))


@agrees(breaks=0)
def test_columns_of_one_tensor_are_combined_in_place(jit):
    return calls(jit(lambda x: (x[:, 0].add_(x[:, 1]), x)))


@agrees()
def test_one_storage_under_two_dtypes(jit):
    @jit
    def step(x):
        y = x * 2
        bits = y.view(torch.int32)
        bits.bitwise_and_(0x7FFFFFFF)
        return y + 1

    return calls(step)


@agrees(breaks=0)
def test_memory_is_read_and_written_under_dtypes_of_one_size(jit):
    kept = torch.randn(4, 6)

    @jit
    def step():
        kept.mul_(-2)
        kept.view(torch.int32)[1:3].bitwise_and_(0x7FFFFFFF)
        return kept + 1, (kept > 0).view(torch.uint8) * 3, kept.half().view(torch.int16)[:, ::2] + 1

    return step(), step(), kept


@agrees()
def test_out_outgrows_memory_that_the_graph_reads(jit):
    memory = torch.arange(50_000.0)
    return jit(lambda: (memory * 2, torch.add(torch.ones(900_000), 1, out=memory[:0])))()


@agrees()
def test_a_foreach_optimizer_over_parameters_that_overlap(jit):
    whole = leaf(3, 2)
    row = whole.detach()[0].requires_grad_()
    optimizer = torch.optim.Adam([whole, row], 0.1, weight_decay=0.5, foreach=True)
    (whole * row).sum().backward()
    jit(optimizer.step)()
    return state(whole, optimizer)


@agrees()
def test_numpy_writes_between_a_read_and_the_flush(jit):
    array = np.ones(3, np.float32)
    shared = torch.from_numpy(array)

    @jit
    def step(x):
        early = x * shared
        array[:] += 1
        late = x * shared
        shared.mul_(0.5)
        exposed = x.exp()
        view = exposed.numpy()
        doubled = exposed * 2
        view[0] = 7
        exposed.add_(1)
        return early, late, array.copy(), doubled, view.copy()

    return calls(step)


@agrees()
def test_dlpack_sees_and_changes_real_values(jit):
    @jit
    def step(x):
        y = x * 2
        alias = torch.from_dlpack(y)
        y.add_(1)
        capsule = to_dlpack(x * 3)
        return alias + 0, np.from_dlpack(x * 4).copy(), torch.from_dlpack(capsule) + 1

    return calls(step)


@agrees()
def test_a_dlpack_alias_made_before_the_call(jit):
    original = torch.zeros(4, 3)
    alias = torch.from_dlpack(original)

    @jit
    def step(x):
        original.add_(x)
        seen = alias * 2
        alias.mul_(0.5)
        return seen, original + 0

    return calls(step)


@agrees()
def test_copying_and_saving_inside_the_step(jit):
    @jit
    def step(x):
        file = io.BytesIO()
        torch.save(x * 2, file)
        file.seek(0)
        return (
            torch.load(file) + 1,
            copy.deepcopy(x * 3),
            pickle.loads(pickle.dumps(x * 4)),
            (x * 5).apply_(abs),
        )

    return calls(step)


def through_torch(tensors, path):
    torch.save(tensors, path)
    return torch.load(path)


def through_safetensors(tensors, path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(tensors, path)
    return safetensors.load_file(path)


@pytest.mark.parametrize("reload", [through_torch, through_safetensors])
def test_weights_from_a_checkpoint_break_the_graph_only_while_numpy_shares_them(
    reload, tmp_path, monkeypatch
):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    norm = nn.BatchNorm1d(3)
    norm.load_state_dict(reload(norm.state_dict(), tmp_path / "weights"), assign=True)
    optimizer = torch.optim.RMSprop(norm.parameters())

    @wholestep.compile
    def step(array=None):
        norm(torch.randn(4, 3)).exp().sum().backward()
        optimizer.step()
        return array is None or array.tolist()

    assert step() and step()
    assert wholestep.stats(step).graphs == 1
    assert step(norm.bias.detach().numpy()) == norm.bias.tolist()


def misaligned(tensor):
    memory = bytearray(b"-" + tensor.detach().numpy().tobytes())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@agrees()
def test_unaligned_memory_that_others_can_see_is_trained_in_place(jit):
    weight = misaligned(torch.randn(5)).requires_grad_()
    address, optimizer = weight.data_ptr(), torch.optim.Adam([weight])
    step = jit(lambda: (weight.sin().sum().backward(), optimizer.step()))
    return step(), step(), state(weight), weight.data_ptr() == address


def test_unaligned_weights_of_a_mapped_file_are_trained_in_one_graph(tmp_path):
    values = torch.randn(5)
    (tmp_path / "weights").write_bytes(b"-" + values.numpy().tobytes())
    storage = torch.UntypedStorage.from_file(str(tmp_path / "weights"), False, 21)[1:]
    weight = nn.Parameter(torch.empty(0).set_(storage))
    optimizer = torch.optim.SGD([weight], lr=1)
    step = wholestep.compile(
        lambda: (optimizer.zero_grad(), weight.sum().backward(), optimizer.step()), fullgraph=True
    )
    for _ in range(5):
        step()
    torch.testing.assert_close(weight.detach(), values - 5)
    assert wholestep.stats(step).replays


@agrees()
def test_a_storage_from_before_the_call_is_moved_to_shared_memory(jit):
    x = torch.randn(1000)
    storage = x.untyped_storage()
    return jit(lambda: (x.mul_(2) + 1, storage.share_memory_().is_shared(), x + 1))()


def first_float_in(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_float.from_address(ctypes.c_void_p.from_address(managed).value).value


@agrees()
def test_a_capsule_and_a_generators_state_hold_real_values(jit):
    @jit
    def step(x):
        saved = torch.get_rng_state().clone()
        first = torch.rand(2)
        torch.set_rng_state(saved)
        return first, torch.rand(2), first_float_in(to_dlpack(x + 1))

    return [step(torch.randn(3)) for _ in range(3)]


EXTENSION = """
#include <Python.h>
#include <ATen/dlpack.h>

extern PyObject *THPVariableClass;
static DLPackExchangeAPI *table;

static PyObject *use(PyObject *module, PyObject *capsule)
{
    table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    return Py_NewRef(CLASS);
}

static PyObject *first(PyObject *module, PyObject *tensor)
{
    DLTensor seen;
    if (table->dltensor_from_py_object_no_sync(tensor, &seen)) return NULL;
    return PyFloat_FromDouble(*(float *)seen.data);
}

static PyMethodDef functions[] = {{"use", use, METH_O}, {"first", first, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "reader", NULL, -1, functions};
PyMODINIT_FUNC PyInit_reader(void) { return PyModule_Create(&module); }
"""


@pytest.mark.parametrize("is_linked", [True, False])
def test_an_extension_reads_real_values(is_linked, tmp_path):
    """One that is linked to torch uses its bindings unseen. The other asks the tensor's class for DLPack."""
    home, source, library = Path(torch.__file__).parent, tmp_path / "reader.c", tmp_path / "reader.so"
    source.write_text(EXTENSION)
    command = [
        "cc",
        "-shared",
        "-fPIC",
        source,
        "-o",
        library,
        f"-I{sysconfig.get_path('include')}",
        f"-I{home}/include",
    ]
    linking = (
        ["-DCLASS=THPVariableClass", f"-L{home}/lib", "-ltorch_python"] if is_linked else ["-DCLASS=Py_None"]
    )
    subprocess.run(command + linking, check=True)
    spec = importlib.util.spec_from_file_location("reader", library)
    reader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reader)
    reader.use(torch._C._dlpack_exchange_api() if is_linked else torch.Tensor.__dlpack_c_exchange_api__)
    step = wholestep.compile(lambda x: [reader.first(x + i) for i in range(100)])
    assert step(torch.ones(3)) == list(range(1, 101))
