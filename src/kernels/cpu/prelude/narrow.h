/* The dtypes u8, i8, i16, f16 and bf16. It follows vector.h, and offers the same names.
 * f16 and bf16 are held as their bits: they can be moved and cast. */
#ifndef WS_PRELUDE_NARROW_H
#define WS_PRELUDE_NARROW_H

#ifndef WS_PRELUDE_VECTOR_H
#include "vector.h"
#endif

WS_DEFINE_TYPES(i8, int8_t)
WS_DEFINE_TYPES(i16, int16_t)
WS_DEFINE_TYPES(f16, uint16_t)
WS_DEFINE_TYPES(bf16, uint16_t)
WS_DEFINE_ACCESS(i8)
WS_DEFINE_ACCESS(i16)
WS_DEFINE_ACCESS(f16)
WS_DEFINE_ACCESS(bf16)

/* A float goes through i32, so that it wraps as it does in PyTorch. */
#define WS_DEFINE_NARROW_INTEGER(T) \
    WS_COMPARISONS(WS_DEFINE_COMPARISON, T) \
    WS_DEFINE_SELECT(T, T) \
    WS_DEFINE_INTEGER(T) \
    WS_DEFINE_CAST(T, i32) \
    WS_DEFINE_CAST(T, i64) \
    WS_DEFINE_CAST(T, u8) \
    WS_DEFINE_CAST(T, i8) \
    WS_DEFINE_CAST(T, i16) \
    WS_DEFINE_CAST_AS(T, f32, ws_##T##_from_i32(ws_i32_from_f32(v))) \
    WS_DEFINE_CAST_AS(T, f64, ws_##T##_from_i32(ws_i32_from_f64(v)))

WS_DEFINE_NARROW_INTEGER(u8)
WS_DEFINE_NARROW_INTEGER(i8)
WS_DEFINE_NARROW_INTEGER(i16)
WS_DEFINE_BOOL_CASTS(i8)
WS_DEFINE_BOOL_CASTS(i16)

WS_INLINE ws_vf32 ws_f32_from_bf16(ws_vbf16 v)
{
    return (ws_vf32)(__builtin_convertvector(v, ws_vu32) << 16);
}

/* Adding just under half of the last place, and that place's bit, rounds half to even. */
WS_INLINE ws_vbf16 ws_bf16_from_f32(ws_vf32 v)
{
    ws_vu32 bits = (ws_vu32)v;
    ws_vi32 rounded = (ws_vi32)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    return __builtin_convertvector(ws_select_i32(v != v, ws_splat_i32(0x7fc0), rounded), ws_vbf16);
}

WS_INLINE ws_vf32 ws_f32_from_f16(ws_vf16 v)
{
    ws_vi32 bits = __builtin_convertvector(v, ws_vi32), magnitude = bits & 0x7fff;
    ws_vi32 normal = (magnitude << 13) + ((127 - 15) << 23);
    ws_vi32 subnormal = (ws_vi32)(ws_f32_from_i32(magnitude) * 0x1p-24f);
    ws_vi32 wide = ws_select_i32(magnitude < 0x400, subnormal, normal) | ((magnitude >= 0x7c00) & 0x7f800000);
    return (ws_vf32)((ws_vu32)wide | (ws_vu32)(bits & 0x8000) << 16);
}

/* The last place of 0.5f is f16's smallest step, so adding it rounds a subnormal. */
WS_INLINE ws_vf16 ws_f16_from_f32(ws_vf32 v)
{
    ws_vf32 size = ws_abs_f32(v);
    ws_vu32 bits = (ws_vu32)size;
    ws_vi32 normal = (ws_vi32)((bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    ws_vi32 subnormal = (ws_vi32)(size + 0.5f) - 0x3f000000;
    ws_vi32 half = ws_select_i32(size < 0x1p-14f, subnormal, normal);
    half = ws_select_i32(size < 0x1p16f, half, 0x7c00 | ((v != v) & 0x200));
    return __builtin_convertvector(half | ((ws_vi32)v >> 16 & 0x8000), ws_vf16);
}

/* PyTorch converts these through f32 too. */
#define WS_DEFINE_CAST_BY_F32(T, S) WS_DEFINE_CAST_AS(T, S, ws_##T##_from_f32(ws_f32_from_##S(v)))
#define WS_DEFINE_HALF_CASTS(T) \
    WS_DEFINE_CAST_BY_F32(f16, T) \
    WS_DEFINE_CAST_BY_F32(T, f16) \
    WS_DEFINE_CAST_BY_F32(bf16, T) \
    WS_DEFINE_CAST_BY_F32(T, bf16)

WS_DEFINE_HALF_CASTS(bool)
WS_DEFINE_HALF_CASTS(u8)
WS_DEFINE_HALF_CASTS(i8)
WS_DEFINE_HALF_CASTS(i16)
WS_DEFINE_HALF_CASTS(i32)
WS_DEFINE_HALF_CASTS(i64)
WS_DEFINE_HALF_CASTS(f64)
WS_DEFINE_CAST_BY_F32(f16, bf16)
WS_DEFINE_CAST_BY_F32(bf16, f16)

#endif
