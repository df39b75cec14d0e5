// Gives torch two GPUs. Their tensors are real CUDA tensors in the doubles' memory, and each
// operator runs its CPU kernel on that memory. It must be loaded before torch is imported,
// and after the CUDA library of a torch that has one.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>

#include "choices.h"
#include "graph.h"

namespace
{

constexpr int GPUS = 2;
constexpr c10::DispatchKeySet CUDA_KEY(c10::DispatchKey::CUDA), CPU_KEY(c10::DispatchKey::CPU);
thread_local c10::DeviceIndex current = 0;
at::Generator generators[GPUS];

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
    c10::Device getDevice() const override
    {
        return {c10::kCUDA, current};
    }
    c10::Device exchangeDevice(c10::Device device) const override
    {
        return {c10::kCUDA, std::exchange(current, device.index())};
    }
    void setDevice(c10::Device device) const override
    {
        current = device.index();
    }
    void uncheckedSetDevice(c10::Device device) const noexcept override
    {
        current = device.index();
    }
    c10::Stream getStream(c10::Device device) const noexcept override
    {
        return c10::Stream(c10::Stream::DEFAULT, device);
    }
    c10::Stream getDefaultStream(c10::Device device) const override
    {
        return getStream(device);
    }
    c10::Stream exchangeStream(c10::Stream stream) const noexcept override
    {
        return stream;
    }
    c10::DeviceIndex deviceCount() const noexcept override
    {
        return GPUS;
    }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override
    {
    }
    void block(void *, const c10::Stream &) const override
    {
    }
};

struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override
    {
        void *address = doubles_allocate(bytes);
        TORCH_CHECK_WITH(OutOfMemoryError, address || !bytes, "CUDA out of memory");
        if (capturing) {
            capturing->blocks.push_back(address);
            return {address, {c10::kCUDA, current}};
        }
        return {address, address, doubles_free, {c10::kCUDA, current}};
    }
    void copy_data(void *to, const void *from, size_t bytes) const override
    {
        std::memcpy(doubles_reach(to, bytes), doubles_reach(from, bytes), bytes);
    }
} allocator;

struct Hooks : at::CUDAHooksInterface {
    Hooks(at::CUDAHooksArgs)
    {
    }
    void init() const override
    {
    }
    bool hasCUDA() const override
    {
        return true;
    }
    bool compiledWithCuDNN() const override
    {
        return true;
    }
    long versionCuDNN() const override
    {
        return 91000;
    }
    long versionRuntimeCuDNN() const override
    {
        return versionCuDNN();
    }
    double batchnormMinEpsilonCuDNN() const override
    {
        return 0;
    }
    bool isBuilt() const override
    {
        return true;
    }
    bool isAvailable() const override
    {
        return true;
    }
    bool hasPrimaryContext(c10::DeviceIndex) const override
    {
        return true;
    }
    c10::DeviceIndex deviceCount() const override
    {
        return GPUS;
    }
    c10::DeviceIndex getCurrentDevice() const override
    {
        return current;
    }
    at::Generator getNewGenerator(c10::DeviceIndex index) const override
    {
        TORCH_CHECK(!capturing, "Cannot construct a new CUDAGeneratorImpl during CUDA graph capture");
        return at::make_generator<GpuGenerator>(index < 0 ? current : index, std::make_shared<Place>());
    }
    c10::Allocator *getPinnedMemoryAllocator() const override
    {
        return c10::GetCPUAllocator();
    }
};

void *bytes_of(const c10::Storage &storage)
{
    void *data = storage.mutable_data();
    return storage.nbytes() && storage.device().is_cuda() ? doubles_reach(data, storage.nbytes()) : data;
}

at::Tensor tensor_on(c10::Storage storage, const at::Tensor &like)
{
    bool on_gpu = storage.device().is_cuda();
    at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                               on_gpu ? CUDA_KEY : CPU_KEY, like.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    made.unsafeGetTensorImpl()->_set_conj(like.is_conj());
    made.unsafeGetTensorImpl()->_set_neg(like.is_neg());
    return made;
}

c10::Storage copy_to_gpu(const c10::Storage &storage)
{
    c10::Storage copy(c10::Storage::use_byte_size_t(), static_cast<int64_t>(storage.nbytes()), &allocator,
                      true);
    std::memcpy(bytes_of(copy), bytes_of(storage), storage.nbytes());
    return copy;
}

// One operator's arguments, with a twin on the host for each tensor on a GPU.
struct Call {
    std::vector<std::pair<at::Tensor, at::Tensor>> twins;
    std::optional<c10::Device> device;
    bool mixed = false, is_dry = false; // in a dry run the twins are zeros of their own

    at::Tensor to_host(const at::Tensor &tensor)
    {
        mixed |=
            tensor.defined() && (tensor.is_cuda() ? device && device != tensor.device() : tensor.dim() > 0);
        if (!tensor.defined() || !tensor.is_cuda()) return tensor;
        device = tensor.device();
        c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                             c10::DataPtr(bytes_of(tensor.storage()), c10::kCPU), c10::GetCPUAllocator(),
                             true);
        if (is_dry) {
            storage = c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(storage.nbytes()),
                                   c10::GetCPUAllocator(), true);
            std::memset(storage.mutable_data(), 0, storage.nbytes());
        }
        for (const auto &[original, twin] : twins) {
            if (original.is_same(tensor)) return twin;
            if (original.is_alias_of(tensor)) storage = twin.storage();
        }
        return twins.emplace_back(tensor, tensor_on(storage, tensor)).second;
    }

    at::Tensor to_gpu(const at::Tensor &tensor)
    {
        for (const auto &[original, twin] : twins) {
            if (twin.is_same(tensor)) return original;
            if (tensor.defined() && twin.is_alias_of(tensor)) return tensor_on(original.storage(), tensor);
        }
        return tensor.defined() ? tensor_on(copy_to_gpu(tensor.storage()), tensor) : tensor;
    }

    // The operator may have resized some.
    void follow_twins()
    {
        for (const auto &[original, twin] : twins) {
            if (twin.storage().nbytes() != original.storage().nbytes()) {
                c10::Storage grown = copy_to_gpu(twin.storage());
                original.storage().set_nbytes(grown.nbytes());
                original.storage().set_data_ptr_noswap(grown.set_data_ptr({}));
            }
            if (original.sizes() != twin.sizes() || original.strides() != twin.strides())
                original.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides());
        }
    }
};

c10::IValue map_tensors(const c10::IValue &value, const std::function<at::Tensor(const at::Tensor &)> &change)
{
    if (value.isTensor()) return change(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
        list.set(i, map_tensors(list.get(i), change));
    return list;
}

std::vector<at::Tensor> tensors_in(const torch::jit::Stack &values)
{
    std::vector<at::Tensor> found;
    for (const c10::IValue &value : values)
        map_tensors(value, [&](const at::Tensor &x) { return x.defined() ? found.emplace_back(x) : x; });
    return found;
}

// Leaves the results, on the host, in place of the arguments.
void run_cpu_kernel(const c10::OperatorHandle &op, Call &call, torch::jit::Stack &values,
                    const std::function<Place()> &place)
{
    const std::string &name = op.schema().name();
    for (c10::IValue &argument : values) {
        argument = map_tensors(argument, [&](const at::Tensor &x) { return call.to_host(x); });
        if (argument.isGenerator()) argument = c10::IValue();
        if (!argument.isDevice()) continue;
        call.device = argument.toDevice();
        argument = c10::Device(c10::kCPU);
    }
    TORCH_CHECK(!call.mixed || name == "aten::copy_" || name.rfind("aten::index", 0) == 0 ||
                    name == "aten::_index_put_impl_",
                "Expected all tensors to be on the same device, in ", name);
    c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                           c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset);
    at::Generator host = at::detail::getDefaultCPUGenerator();
    const at::Tensor host_state = place ? host.get_state() : at::Tensor();
    if (place) host.set_current_seed(place().seed * 0x9E3779B1 + place().offset);
    auto restore = c10::make_scope_exit([&] { place ? host.set_state(host_state) : void(); });
    std::optional<at::MemoryFormat> format;
    if (name == "aten::convolution") format = convolution_format(values[0].toTensor(), values[1].toTensor());
    if (name == "aten::convolution_backward")
        format = convolution_format(values[1].toTensor(), values[2].toTensor());
    const bool widens = adds_number_to_halves(name, values);
    const at::ScalarType narrow = widens ? values[0].toTensor().scalar_type() : at::kFloat;
    if (widens) values[1] = values[1].toTensor().to(at::kFloat).reshape({1});
    op.redispatchBoxed(CPU_KEY, &values);
    if (widens) values[0] = values[0].toTensor().to(narrow);
    for (size_t i = 0; format && i < values.size() && i < 2; i++)
        if (values[i].toTensor().defined()) values[i] = values[i].toTensor().contiguous(*format);
}

std::function<Place()> place_of_draw(const c10::OperatorHandle &op, const torch::jit::Stack &arguments)
{
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return nullptr;
    at::Generator generator;
    int64_t count = 1;
    for (const c10::IValue &argument : arguments) {
        if (argument.isGenerator()) generator = argument.toGenerator();
        if (!argument.isTensor() || !argument.toTensor().defined() || !argument.toTensor().is_cuda())
            continue;
        count = argument.toTensor().numel();
        if (!generator.defined()) generator = generators[argument.toTensor().get_device()];
    }
    return draw(state_of((generator.defined() ? generator : generators[current]).unsafeGetGeneratorImpl()),
                count);
}

// A graph keeps addresses, not tensors, and the values of numbers on the host.
at::Tensor as_in_graph(const at::Tensor &tensor)
{
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    if (!tensor.is_cuda()) return tensor.clone();
    return tensor_on(c10::Storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                                  c10::DataPtr(tensor.storage().mutable_data(), tensor.device()), nullptr,
                                  false),
                     tensor);
}

void add_to_graph(const c10::OperatorHandle &op, torch::jit::Stack arguments, torch::jit::Stack results,
                  const std::function<Place()> &place)
{
    for (torch::jit::Stack *values : {&arguments, &results})
        for (c10::IValue &value : *values)
            value = map_tensors(value, as_in_graph);
    capturing->add([op, arguments, targets = tensors_in(results), place] {
        Call call;
        torch::jit::Stack values = arguments;
        run_cpu_kernel(op, call, values, place);
        const std::vector<at::Tensor> made = tensors_in(values);
        for (size_t i = 0; i < made.size(); i++)
            std::memmove(bytes_of(targets[i].storage()), made[i].storage().data(),
                         made[i].storage().nbytes());
    });
}

void note_wait()
{
    doubles_torch_waits++;
    if (capturing) capturing->is_invalid = true;
    TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing");
}

void run_generic_kernel(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    using Key = c10::DispatchKey;
    for (Key key : {Key::CPU, Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional,
                    Key::CompositeImplicitAutograd})
        if (op.hasKernelForDispatchKey(key)) return op.callBoxedForDispatchKey(key, *stack);
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The simulated GPU has no ", op.schema().name());
}

void run_on_host(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    const c10::FunctionSchema &schema = op.schema();
    const std::string &name = schema.name();
    const c10::AliasInfo *aliasing = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    if ((aliasing && !aliasing->isWrite()) || name == "aten::set_" || name == "aten::is_set_to")
        return run_generic_kernel(op, stack); // these touch no element
    const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
    const bool copies = name == "aten::copy_", to_host = copies && arguments[0].toTensor().is_cpu();
    if (to_host || (copies && arguments[1].toTensor().is_cpu()) ||
        op.hasTag(at::Tag::data_dependent_output) || name == "aten::nonzero")
        note_wait();
    const std::function<Place()> place = place_of_draw(op, arguments);
    Call call;
    call.is_dry = capturing;
    torch::jit::Stack results = arguments;
    run_cpu_kernel(op, call, results, place);
    c10::OptionalDeviceGuard guard(call.device);
    call.follow_twins();
    for (c10::IValue &result : results)
        if (!to_host) result = map_tensors(result, [&](const at::Tensor &x) { return call.to_gpu(x); });
    if (capturing) add_to_graph(op, arguments, results, place);
    stack->insert(stack->end(), results.begin(), results.end());
}

// Sets aside some numbers of the default generator, and gives their seed and offset on the GPU.
at::Tensor philox_state(const at::Tensor &like, int64_t count)
{
    c10::OptionalDeviceGuard guard(like.device());
    const at::Tensor state = at::detail::empty_generic({2}, &allocator, CUDA_KEY, at::kLong, std::nullopt);
    const auto store = [place = draw(state_of(generators[current].unsafeGetGeneratorImpl()), count),
                        to = as_in_graph(state)] { *static_cast<Place *>(bytes_of(to.storage())) = place(); };
    capturing ? capturing->add(store) : store();
    return state;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format)
{
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(sizes, &allocator, CUDA_KEY, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>)
{
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(sizes, strides, &allocator, CUDA_KEY,
                                             c10::dtype_or_default(dtype));
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &allocator)

} // namespace

namespace at
{
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, Hooks)
}

TORCH_LIBRARY_IMPL(_, CUDA, library)
{
    library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library)
{
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
}

TORCH_LIBRARY(simulated, library)
{
    library.def("philox_state", philox_state);
}

extern "C" void torch_gpu_choose_attention(void)
{
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

// Replaces CUDA's kernel, or a generic one that would look for CUDA's own code. Unless the operator runs
// `on_host`, its generic kernel is given the GPU's tensors.
extern "C" void torch_gpu_take_over(const char *name, bool on_host)
{
    static torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    library.impl(name, on_host ? torch::CppFunction::makeFromBoxedFunction<run_on_host>()
                               : torch::CppFunction::makeFromBoxedFunction<run_generic_kernel>());
}

extern "C" void torch_gpu_set_generator(int index, c10::GeneratorImpl *generator)
{
    generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

extern "C" int torch_gpu_exchange(int index)
{
    return index < 0 ? current : std::exchange(current, index);
}

// For torch.cuda.CUDAGraph.

extern "C" Graph *torch_gpu_new_graph(bool registers_lazily)
{
    auto *graph = new Graph;
    graph->registers_lazily = registers_lazily;
    return graph;
}

extern "C" void torch_gpu_register_generator(Graph *graph, c10::GeneratorImpl *generator)
{
    graph->drawings[state_of(generator)];
}

extern "C" void torch_gpu_begin_capture(Graph *graph)
{
    doubles_begin_capture(reinterpret_cast<void *>(doubles_stream));
    capturing = graph;
}

extern "C" bool torch_gpu_end_capture(Graph *graph)
{
    capturing = nullptr;
    graph->captured = doubles_end_capture();
    return !graph->is_invalid;
}

extern "C" void torch_gpu_launch_graph(Graph *graph)
{
    graph->launch();
}

extern "C" void torch_gpu_delete_graph(Graph *graph)
{
    doubles_finish();
    if (graph->captured) doubles_destroy_graph(graph->captured);
    for (void *block : graph->blocks)
        doubles_free(block);
    delete graph;
}
