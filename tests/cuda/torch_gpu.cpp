// Gives a torch without CUDA two GPUs. Their tensors are real CUDA tensors in the doubles' memory, and each
// operator runs its CPU kernel on that memory. It must be loaded before torch is imported.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>

#include "doubles/doubles.h"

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
    at::Generator getNewGenerator(c10::DeviceIndex) const override
    {
        return at::detail::createCPUGenerator();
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
    bool mixed = false;

    at::Tensor to_host(const at::Tensor &tensor)
    {
        mixed |=
            tensor.defined() && (tensor.is_cuda() ? device && device != tensor.device() : tensor.dim() > 0);
        if (!tensor.defined() || !tensor.is_cuda()) return tensor;
        device = tensor.device();
        c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                             c10::DataPtr(bytes_of(tensor.storage()), c10::kCPU), c10::GetCPUAllocator(),
                             true);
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
            if (bytes_of(twin.storage()) != bytes_of(original.storage())) {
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

void swap_generators(c10::DeviceIndex index)
{
    at::Generator host = at::detail::getDefaultCPUGenerator();
    at::Tensor state = host.get_state();
    host.set_state(generators[index].get_state());
    generators[index].set_state(state);
}

void run_on_host(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    const c10::FunctionSchema &schema = op.schema();
    const std::string &name = schema.name();
    const c10::AliasInfo *aliasing = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    if ((aliasing && !aliasing->isWrite()) || name == "aten::set_" || name == "aten::is_set_to")
        return op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack); // these touch no element
    Call call;
    for (auto argument = stack->end() - std::ssize(schema.arguments()); argument != stack->end();
         ++argument) {
        *argument = map_tensors(*argument, [&](const at::Tensor &x) { return call.to_host(x); });
        if (!argument->isDevice()) continue;
        call.device = argument->toDevice();
        *argument = c10::Device(c10::kCPU);
    }
    bool copies = name == "aten::copy_";
    TORCH_CHECK(!call.mixed || copies || name.rfind("aten::index", 0) == 0 ||
                    name == "aten::_index_put_impl_",
                "Expected all tensors to be on the same device, in ", name);
    at::Tensor target = copies ? stack->end()[-3].toTensor() : at::Tensor();
    c10::OptionalDeviceGuard guard(call.device);
    {
        bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
        if (draws) swap_generators(current);
        auto swap_back = c10::make_scope_exit([&] { draws ? swap_generators(current) : void(); });
        c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                 c10::autocast_dispatch_keyset);
        op.redispatchBoxed(CPU_KEY, stack);
    }
    call.follow_twins();
    bool to_host = copies && !call.twins.front().second.is_same(target);
    for (auto result = stack->end() - std::ssize(schema.returns()); !to_host && result != stack->end();
         ++result)
        *result = map_tensors(*result, [&](const at::Tensor &x) { return call.to_gpu(x); });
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
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks)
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

// For an operator that has a kernel for all devices, which would look for CUDA's own code.
extern "C" void torch_gpu_take_over(const char *name)
{
    static torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

extern "C" void torch_gpu_set_generator(int index, c10::GeneratorImpl *generator)
{
    generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

extern "C" int torch_gpu_exchange(int index)
{
    return index < 0 ? current : std::exchange(current, index);
}
