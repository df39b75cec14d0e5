// What PyTorch's CUDA source decides otherwise than the CPU's: kernels, layouts and rounding.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

namespace
{

// After sdp_utils.cpp, for sm_80. It leaves shared key heads to the math form.
inline int64_t choose_attention(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value,
                                const std::optional<at::Tensor> &mask, double, bool is_causal,
                                std::optional<double>, bool)
{
    bool is_plain = query.dim() == 4 && key.dim() == 4 && value.dim() == 4;
    for (const at::Tensor &x : {query, key, value})
        is_plain = is_plain && x.numel() && x.stride(3) == 1 && x.size(0) == query.size(0) &&
                   x.size(1) == query.size(1);
    const bool is_half = at::isReducedFloatingType(query.scalar_type());
    const int64_t width = query.size(-1), value_width = value.size(-1), alignment = is_half ? 8 : 4;
    const bool is_aligned = width % alignment == 0 && value_width % alignment == 0;
    const bool mask_suits = !mask || mask->stride(-1) == 1;
    const at::Context &context = at::globalContext();
    for (at::SDPBackend backend : at::globalContext().sDPPriorityOrder()) {
        bool suits = backend == at::SDPBackend::math && context.userEnabledMathSDP();
        if (is_plain && backend == at::SDPBackend::flash_attention)
            suits = context.userEnabledFlashSDP() && is_half && !mask && width == value_width &&
                    width <= 256 && (!is_causal || query.size(2) == key.size(2));
        if (is_plain && backend == at::SDPBackend::efficient_attention)
            suits = context.userEnabledMemEfficientSDP() && (is_half || query.scalar_type() == at::kFloat) &&
                    is_aligned && mask_suits;
        if (is_plain && backend == at::SDPBackend::cudnn_attention)
            suits = context.userEnabledCuDNNSDP() && is_half && is_aligned && width <= 128 && mask_suits &&
                    key.size(2) > 1 && !(mask && mask->requires_grad());
        if (suits) return static_cast<int64_t>(backend);
    }
    TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

// After ConvUtils.h: channels go last if they do in either operand, except in float64.
inline at::MemoryFormat convolution_format(const at::Tensor &input, const at::Tensor &weight)
{
    TORCH_CHECK(input.is_floating_point() || input.is_complex(), "getCudnnDataType() not supported for ",
                input.scalar_type());
    for (const at::Tensor &x : {input, weight})
        if (input.scalar_type() != at::kDouble && x.suggest_memory_format() != at::MemoryFormat::Contiguous)
            return x.suggest_memory_format();
    return at::MemoryFormat::Contiguous;
}

// CUDA keeps that number in float32, where the CPU rounds it first.
inline bool adds_number_to_halves(const std::string &name, const std::vector<c10::IValue> &arguments)
{
    return (name == "aten::add" || name == "aten::add_" || name == "aten::sub" || name == "aten::sub_") &&
           arguments[1].isTensor() && arguments[1].toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
           arguments[0].toTensor().dim() && at::isReducedFloatingType(arguments[0].toTensor().scalar_type());
}

} // namespace
