// A GPU's generator: a seed and an offset, in a state that several generators may share.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>

#include <cstring>

#include "../doubles/doubles.h"

namespace
{

struct Place {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
};

struct GpuGenerator : c10::GeneratorImpl {
    std::shared_ptr<Place> state;

    GpuGenerator(c10::DeviceIndex index, std::shared_ptr<Place> given)
        : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)),
          state(std::move(given))
    {
    }
    Place &outside_capture() const
    {
        TORCH_CHECK(!doubles_is_capturing(),
                    "Cannot use a generator's seed or offset during CUDA graph capture");
        return *state;
    }
    void set_current_seed(uint64_t seed) override
    {
        outside_capture() = {seed, 0};
    }
    void set_offset(uint64_t offset) override
    {
        TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
        outside_capture().offset = offset;
    }
    uint64_t get_offset() const override
    {
        return outside_capture().offset;
    }
    uint64_t current_seed() const override
    {
        return state->seed;
    }
    uint64_t seed() override
    {
        set_current_seed(c10::detail::getNonDeterministicRandom(true));
        return state->seed;
    }
    void set_state(const c10::TensorImpl &bytes) override
    {
        TORCH_CHECK(bytes.numel() == sizeof(Place), "RNG state is wrong size");
        std::memcpy(&outside_capture(), bytes.data(), sizeof(Place));
    }
    c10::intrusive_ptr<c10::TensorImpl> get_state() const override
    {
        at::TensorBase bytes = at::detail::empty_cpu({sizeof(Place)}, at::kByte);
        std::memcpy(bytes.mutable_data_ptr(), &outside_capture(), sizeof(Place));
        return bytes.getIntrusivePtr();
    }
    void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl> &other) override
    {
        state = dynamic_cast<GpuGenerator &>(*other).state;
    }
    c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override
    {
        return c10::make_intrusive<GpuGenerator>(device().index(), state);
    }
    GeneratorImpl *clone_impl() const override
    {
        return new GpuGenerator(device().index(), std::make_shared<Place>(*state));
    }
};

inline std::shared_ptr<Place> state_of(c10::GeneratorImpl *generator)
{
    auto *own = dynamic_cast<GpuGenerator *>(generator);
    TORCH_CHECK(own, "Expected a 'cuda' device type for generator but found 'cpu'");
    return own->state;
}

} // namespace
