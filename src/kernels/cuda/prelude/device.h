/* Pasted at the top of generated CUDA. It includes nothing, since NVRTC may have no headers at hand.
 * f16 and bf16 are held as their bits, and a bool is a byte that holds 0 or 1. */
typedef unsigned long long ws_word;
typedef unsigned char ws_bool;
typedef unsigned char ws_u8;
typedef signed char ws_i8;
typedef short ws_i16;
typedef int ws_i32;
typedef long long ws_i64;
typedef unsigned short ws_f16;
typedef unsigned short ws_bf16;
typedef float ws_f32;
typedef double ws_f64;

#define WS_INLINE static __device__ __forceinline__
#define WS_THREADS 256

/* Memory. Every access goes through WS_TOUCH, which lets an emulator check it. */

enum ws_touch { WS_READS, WS_WRITES, WS_RACES };
#ifndef WS_TOUCH
#define WS_TOUCH(pointer, how) (pointer)
#endif

template <typename T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) ws_pack {
    T at[N];
};

template <typename T> WS_INLINE T ws_load(const T *p)
{
    return *WS_TOUCH(p, WS_READS);
}

template <typename T> WS_INLINE void ws_store(T *p, T value)
{
    *WS_TOUCH(p, WS_WRITES) = value;
}

template <int N, typename T> WS_INLINE ws_pack<T, N> ws_load_pack(const T *p)
{
    return ws_load((const ws_pack<T, N> *)p);
}

template <int N, typename T> WS_INLINE void ws_store_pack(T *p, ws_pack<T, N> values)
{
    ws_store((ws_pack<T, N> *)p, values);
}

template <int N, typename T> WS_INLINE ws_pack<T, N> ws_load_strided(const T *p, ws_i64 stride)
{
    ws_pack<T, N> values;
#pragma unroll
    for (int i = 0; i < N; i++)
        values.at[i] = ws_load(p + i * stride);
    return values;
}

template <int N, typename T> WS_INLINE void ws_store_strided(T *p, ws_i64 stride, ws_pack<T, N> values)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        ws_store(p + i * stride, values.at[i]);
}

/* Where several threads may store to one place, and any of them may win. */
template <typename T> WS_INLINE void ws_store_racing(T *p, T value)
{
    *WS_TOUCH(p, WS_RACES) = value;
}

template <typename T> WS_INLINE void ws_add_atomically(T *p, T value)
{
    atomicAdd(WS_TOUCH(p, WS_RACES), value);
}

WS_INLINE void ws_add_atomically(ws_i64 *p, ws_i64 value)
{
    ws_add_atomically((ws_word *)p, (ws_word)value);
}

/* Conversions. */

template <typename To, typename From> WS_INLINE To ws_bits(From value)
{
    static_assert(sizeof(To) == sizeof(From), "only the type changes");
    To same;
    memcpy(&same, &value, sizeof same);
    return same;
}

WS_INLINE ws_f32 ws_widen_bf16(ws_bf16 x)
{
    return ws_bits<ws_f32>((unsigned)x << 16);
}

WS_INLINE ws_bf16 ws_narrow_bf16(ws_f32 x)
{
    const unsigned bits = ws_bits<unsigned>(x);
    return x != x ? 0x7fc0 : (ws_bf16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Moved to f32's fields, a finite value is only too small by a factor of 2^112. */
WS_INLINE ws_f32 ws_widen_f16(ws_f16 x)
{
    const unsigned moved = (x & 0x8000U) << 16 | (x & 0x7fffU) << 13;
    if ((x & 0x7c00) == 0x7c00) return ws_bits<ws_f32>(moved | 0x7f800000);
    return ws_bits<ws_f32>(moved) * 0x1p112f;
}

WS_INLINE ws_f16 ws_narrow_f16(ws_f32 x)
{
    const ws_f32 size = fabsf(x);
    const unsigned bits = ws_bits<unsigned>(size), sign = ws_bits<unsigned>(x) >> 16 & 0x8000;
    if (!(size < 0x1p16f)) return (ws_f16)(sign | (x != x ? 0x7e00 : 0x7c00));
    if (size < 0x1p-14f) return (ws_f16)(sign | (unsigned)rintf(size * 0x1p24f));
    return (ws_f16)(sign | (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

/* The functions that the operator table names. */

#define WS_DEFINE_SELECT(T) \
    WS_INLINE ws_##T ws_select_##T(ws_bool condition, ws_##T a, ws_##T b) \
    { \
        return condition ? a : b; \
    }

#define WS_DEFINE_1(T, name, value) \
    WS_INLINE ws_##T ws_##name##_##T(ws_##T a) \
    { \
        return (ws_##T)(value); \
    }

#define WS_DEFINE_2(T, name, value) \
    WS_INLINE ws_##T ws_##name##_##T(ws_##T a, ws_##T b) \
    { \
        return (ws_##T)(value); \
    }

#define WS_DEFINE_NUMBER(T) \
    WS_DEFINE_SELECT(T) \
    WS_DEFINE_1(T, sign, (a > 0) - (a < 0)) \
    WS_DEFINE_2(T, maximum, a != a || a > b ? a : b) \
    WS_DEFINE_2(T, minimum, a != a || a < b ? a : b)

#define WS_DEFINE_INTEGER(T) \
    WS_DEFINE_NUMBER(T) \
    WS_DEFINE_1(T, abs, a < 0 ? -a : a) \
    WS_DEFINE_2(T, shift_left, (ws_word)b < 8 * sizeof a ? (ws_word)a << b : 0) \
    WS_DEFINE_2(T, shift_right, (ws_word)b < 8 * sizeof a ? a >> b : -(a < 0))

/* F ends the names of the math library's functions for T. */
#define WS_DEFINE_FLOAT(T, F) \
    WS_DEFINE_NUMBER(T) \
    WS_INLINE ws_##T ws_fma_##T(ws_##T a, ws_##T b, ws_##T c) \
    { \
        return fma##F(a, b, c); \
    } \
    WS_DEFINE_1(T, abs, fabs##F(a)) \
    WS_DEFINE_1(T, relu, a < 0 ? 0 : a) \
    WS_DEFINE_1(T, floor, floor##F(a)) \
    WS_DEFINE_1(T, trunc, trunc##F(a)) \
    WS_DEFINE_1(T, round, rint##F(a)) \
    WS_DEFINE_1(T, sqrt, sqrt##F(a)) \
    WS_DEFINE_1(T, exp, exp##F(a)) \
    WS_DEFINE_1(T, expm1, expm1##F(a)) \
    WS_DEFINE_1(T, log, log##F(a)) \
    WS_DEFINE_1(T, log1p, log1p##F(a)) \
    WS_DEFINE_1(T, exp2, exp2##F(a)) \
    WS_DEFINE_1(T, log2, log2##F(a)) \
    WS_DEFINE_1(T, log10, log10##F(a)) \
    WS_DEFINE_1(T, sin, sin##F(a)) \
    WS_DEFINE_1(T, cos, cos##F(a)) \
    WS_DEFINE_1(T, tanh, tanh##F(a)) \
    WS_DEFINE_1(T, sigmoid, 1 / (1 + exp##F(-a))) \
    WS_DEFINE_1(T, erf, erf##F(a)) \
    WS_DEFINE_2(T, pow, pow##F(a, b)) \
    WS_DEFINE_2(T, fmod, fmod##F(a, b)) \
    WS_DEFINE_2(T, atan2, atan2##F(a, b))

WS_DEFINE_SELECT(bool)
WS_DEFINE_INTEGER(u8)
WS_DEFINE_INTEGER(i8)
WS_DEFINE_INTEGER(i16)
WS_DEFINE_INTEGER(i32)
WS_DEFINE_INTEGER(i64)
WS_DEFINE_FLOAT(f32, f)
WS_DEFINE_FLOAT(f64, )

/* Teams. The LANES threads of a team lie STRIDE apart in the block, and all of the block's threads call. */

template <typename T> WS_INLINE T ws_from_lane(T value, int distance)
{
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (int i = 0; i < (int)(sizeof words / 4); i++)
        words[i] = __shfl_xor_sync(0xffffffff, words[i], distance);
    memcpy(&value, words, sizeof value);
    return value;
}

WS_INLINE void *ws_shared()
{
    __shared__ ws_pack<ws_word, 2> entries[WS_THREADS];
    return entries;
}

/* The team's first thread gets the result. The order is fixed, so a run repeats bit for bit. */
template <int STRIDE, int LANES, typename T, typename Combine> WS_INLINE T ws_reduce(T value, Combine combine)
{
#pragma unroll
    for (int distance = STRIDE; distance < STRIDE * LANES && distance < 32; distance *= 2)
        value = combine(value, ws_from_lane(value, distance));
    if (LANES == 1 || STRIDE * LANES <= 32) return value;
    const int apart = STRIDE < 32 ? 32 : STRIDE;
    T *const entries = (T *)ws_shared();
    entries[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x % (STRIDE * LANES) < STRIDE)
        for (int distance = apart; distance < STRIDE * LANES; distance += apart)
            value = combine(value, entries[threadIdx.x + distance]);
    __syncthreads();
    return value;
}

/* The sum of what the team's earlier threads gave. */
template <int STRIDE, int LANES, typename T> WS_INLINE T ws_sum_before(T value)
{
    T *const entries = (T *)ws_shared(), sum = 0;
    if (LANES == 1) return sum;
    entries[threadIdx.x] = value;
    __syncthreads();
    for (unsigned back = threadIdx.x / STRIDE % LANES; back > 0; back--)
        sum += entries[threadIdx.x - back * STRIDE];
    __syncthreads();
    return sum;
}

template <typename T> struct ws_found {
    T value;
    ws_i64 index; /* negative for none yet */
};

/* The first NaN, or else the first greatest. */
template <typename T> WS_INLINE ws_found<T> ws_better(ws_found<T> a, ws_found<T> b)
{
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
    if ((a_nan && b_nan) || a.value == b.value) return a.index < b.index ? a : b;
    return a_nan || a.value > b.value ? a : b;
}

WS_INLINE ws_i64 ws_clamp_index(ws_i64 index, ws_i64 last)
{
    return index < 0 ? 0 : index > last ? last : index;
}

/* As PyTorch's own kernels do, this ends the run and fails the next call that waits for the GPU. */
WS_INLINE void ws_refuse_index()
{
    __assertfail("an index or a class is out of range; CUDA_LAUNCH_BLOCKING=1 makes it an exception",
                 "wholestep", 0, "a compiled step", 1);
}

/* Copy number blockIdx.y has three words: where to, where from and how many bytes. */
extern "C" __global__ void __launch_bounds__(WS_THREADS) ws_copy(const ws_word *__restrict__ table)
{
    const ws_word *const at = table + 3 * blockIdx.y;
    const ws_word to = ws_load(at), from = ws_load(at + 1), bytes = ws_load(at + 2);
    const ws_word first = (ws_word)blockIdx.x * WS_THREADS + threadIdx.x,
                  all = (ws_word)gridDim.x * WS_THREADS;
    const ws_word packs = (to | from) % 16 ? 0 : bytes / 16;
    for (ws_word i = first; i < packs; i += all)
        ws_store_pack((ws_i32 *)to + 4 * i, ws_load_pack<4>((const ws_i32 *)from + 4 * i));
    for (ws_word i = 16 * packs + first; i < bytes; i += all)
        ws_store((ws_u8 *)to + i, ws_load((const ws_u8 *)from + i));
}
