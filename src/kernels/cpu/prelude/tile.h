/* What products and convolutions compute with: ws_tf32 and ws_tf64, vectors of WS_TILE_BYTES. The emitter
 * defines that width, because it shapes its register tiles to it. It follows vector.h. */
#ifndef WS_PRELUDE_TILE_H
#define WS_PRELUDE_TILE_H

#ifndef WS_PRELUDE_VECTOR_H
#include "vector.h"
#endif
#ifndef WS_TILE_BYTES
#define WS_TILE_BYTES (WS_LANES * 4)
#endif

/* Copies of a routine for each constant argument would cost more to build than they save. */
#ifdef __clang__
#define WS_ROUTINE WS_OUTLINE
#else
#define WS_ROUTINE WS_OUTLINE __attribute__((noclone))
#endif

/* Left alone, GCC reloads a vector for each of its few uses, and computes all of a tile's addresses at once.
 */
#if defined(__x86_64__) && WS_TILE_BYTES <= WS_LANES * 4
#define WS_KEEP_VECTOR(v) __asm__("" : "+v"(v))
#else
#define WS_KEEP_VECTOR(v) (void)0
#endif
#define WS_KEEP_ADDRESS(p) __asm__ volatile("" : "+r"(p))

/* sum += a * b, fused. With a builtin, GCC lets a sum that takes several terms wander between registers. */
#if defined(__FMA__) && defined(__x86_64__) && WS_TILE_BYTES <= WS_LANES * 4
#define WS_ADD_PRODUCT_f32(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define WS_ADD_PRODUCT_f64(sum, a, b) __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__aarch64__) && WS_TILE_BYTES == 16
#define WS_ADD_PRODUCT_f32(sum, a, b) __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b))
#define WS_ADD_PRODUCT_f64(sum, a, b) __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(sum) : "w"(a), "w"(b))
#else
#define WS_ADD_PRODUCT_f32(sum, a, b) ((sum) += (a) * (b))
#define WS_ADD_PRODUCT_f64 WS_ADD_PRODUCT_f32
#endif

WS_INLINE int64_t ws_clamp(int64_t x, int64_t low, int64_t high)
{
    return x < low ? low : x > high ? high : x;
}

/* The address is an integer because it may run past the tensor's end. */
WS_INLINE void ws_prefetch_lines(uintptr_t *address, int lines)
{
    for (int i = 0; i < lines; i++, *address += 64)
        __builtin_prefetch((const void *)*address, 0, 2);
}

/* A place in a block that is made of runs of cache lines. */
typedef struct {
    uintptr_t run;
    int64_t line;
} ws_ahead;

WS_INLINE void ws_fetch(ws_ahead *ahead, int count, int64_t lines_in_run, int64_t run_bytes)
{
    _Pragma("GCC unroll 1") for (int i = 0; i < count; i++)
    {
        __builtin_prefetch((const void *)(ahead->run + (uintptr_t)ahead->line * 64), 0, 2);
        if (++ahead->line == lines_in_run) *ahead = (ws_ahead){ahead->run + (uintptr_t)run_bytes, 0};
    }
}

/* Sets, or adds to, a few elements of a matrix from a dense array. */
#define WS_SPREAD(to, to_row, to_column, from, rows, columns, add) \
    for (int i = 0; i < (rows); i++) \
        _Pragma("GCC unroll 8") for (int j = 0; j < (columns); j++) \
        { \
            __typeof__(to) target = (to) + i * (to_row) + j * (to_column); \
            *target = (add) ? *target + (from)[i * (columns) + j] : (from)[i * (columns) + j]; \
        }

/* Max pooling's choice between two ws_vS, by the ws_vT `v` and `best`. */
#define WS_IF_GREATER(T, S, v, best, yes, no) ws_select_##S(ws_lt_##T(best, v) | ws_ne_##T(v, v), yes, no)

#define WS_TILE_LANES_f32 (WS_TILE_BYTES / 4)
#define WS_TILE_LANES_f64 (WS_TILE_BYTES / 8)

#define WS_2_LANES(f, at, ...) f(at, __VA_ARGS__), f((at) + 1, __VA_ARGS__)
#define WS_4_LANES(f, at, ...) WS_2_LANES(f, at, __VA_ARGS__), WS_2_LANES(f, (at) + 2, __VA_ARGS__)
#define WS_8_LANES(f, at, ...) WS_4_LANES(f, at, __VA_ARGS__), WS_4_LANES(f, (at) + 4, __VA_ARGS__)
#define WS_16_LANES(f, at, ...) WS_8_LANES(f, at, __VA_ARGS__), WS_8_LANES(f, (at) + 8, __VA_ARGS__)
#if WS_TILE_BYTES == 64
#define WS_LIST_f32 WS_16_LANES
#define WS_LIST_f64 WS_8_LANES
#elif WS_TILE_BYTES == 32
#define WS_LIST_f32 WS_8_LANES
#define WS_LIST_f64 WS_4_LANES
#else
#define WS_LIST_f32 WS_4_LANES
#define WS_LIST_f64 WS_2_LANES
#endif

/* Of two vectors cut into runs of `run` lanes, WS_EVEN_RUNS interleaves the even runs, WS_ODD_RUNS the odd.
 */
#define WS_EVEN_RUNS(i, run, lanes) (((i) & (run) ? (lanes) + (i) - (run) : (i)) % (2 * (lanes)))
#define WS_ODD_RUNS(i, run, lanes) (((i) & (run) ? (lanes) + (i) : (i) + (run)) % (2 * (lanes)))
#ifdef __clang__
#define WS_RUNS(T, which, a, b, run) \
    __builtin_shufflevector(a, b, WS_LIST_##T(which, 0, run, WS_TILE_LANES_##T))
#else
#define WS_RUNS(T, which, a, b, run) \
    __builtin_shuffle(a, b, (ws_tmask_##T){WS_LIST_##T(which, 0, run, WS_TILE_LANES_##T)})
#endif

/* Folding vectors i and i + run, for each run from half the lanes down to 1, leaves vector i's sum in lane i.
 */
#define WS_FOLD(T, a, b, run) (WS_RUNS(T, WS_EVEN_RUNS, a, b, run) + WS_RUNS(T, WS_ODD_RUNS, a, b, run))

#define WS_ELEMENT_BELOW(i, p, n) ((i) < (n) ? (p)[i] : 0)
#define WS_LANE_NUMBER(i, unused) (i)

#if WS_TILE_BYTES == 64 && defined(__AVX512F__)
#define WS_IS_WHOLE(T, n) 0 /* a mask costs less than asking */
#define WS_LOAD_FIRST_f32(p, n) __builtin_ia32_loadups512_mask(p, (ws_tf32){0}, (uint16_t)((1U << (n)) - 1))
#define WS_LOAD_FIRST_f64(p, n) __builtin_ia32_loadupd512_mask(p, (ws_tf64){0}, (uint8_t)((1U << (n)) - 1))
#define WS_STORE_FIRST_f32(p, v, n) __builtin_ia32_storeups512_mask(p, v, (uint16_t)((1U << (n)) - 1))
#define WS_STORE_FIRST_f64(p, v, n) __builtin_ia32_storeupd512_mask(p, v, (uint8_t)((1U << (n)) - 1))
#else
#define WS_IS_WHOLE(T, n) ((n) == WS_TILE_LANES_##T)
#if WS_TILE_BYTES == 32 && defined(__AVX2__)
#define WS_LOAD_FIRST_f32(p, n) \
    __builtin_ia32_maskloadps256((const ws_tf32 *)(p), \
                                 (ws_tmask_f32){WS_LIST_f32(WS_LANE_NUMBER, 0, 0)} < (n))
#define WS_LOAD_FIRST_f64(p, n) \
    (ws_tf64) __builtin_ia32_maskloadps256((const ws_tf32 *)(p), \
                                           (ws_tmask_f32){WS_LIST_f32(WS_LANE_NUMBER, 0, 0)} < 2 * (n))
#else
#define WS_LOAD_FIRST_f32(p, n) ((ws_tf32){WS_LIST_f32(WS_ELEMENT_BELOW, 0, p, n)})
#define WS_LOAD_FIRST_f64(p, n) ((ws_tf64){WS_LIST_f64(WS_ELEMENT_BELOW, 0, p, n)})
#endif
#define WS_STORE_FIRST_f32(p, v, n) __builtin_memcpy(p, &(v), (n) * sizeof *(p))
#define WS_STORE_FIRST_f64 WS_STORE_FIRST_f32
#endif

/* One round of a transposition: trades odd runs of row i for even runs of row i + run. */
#define WS_TRADE_RUNS(T, rows, run) \
    _Pragma("GCC unroll 16") for (int i = 0; i + (run) < WS_TILE_LANES_##T; i++) \
    { \
        if (i & (run)) continue; \
        ws_t##T even = WS_RUNS(T, WS_EVEN_RUNS, (rows)[i], (rows)[i + (run)], run); \
        (rows)[i + (run)] = WS_RUNS(T, WS_ODD_RUNS, (rows)[i], (rows)[i + (run)], run); \
        (rows)[i] = even; \
    }

/* Transposes a whole square, if this machine has a shortcut. With AVX2, loads can cross the two halves of a
 * vector for nothing, which leaves four shuffles for each pair of rows. */
#define ws_quick_square_f64(...) 0
#if WS_TILE_BYTES == 32 && WS_LANES == 8
#define WS_MIX(a, b, p, q, r, s) WS_PICK(a, b, p, q, r, s, (p) + 4, (q) + 4, (r) + 4, (s) + 4)
#ifdef __clang__
#define WS_PICK __builtin_shufflevector
#else
#define WS_PICK(a, b, ...) __builtin_shuffle(a, b, (ws_vi32){__VA_ARGS__})
#endif

WS_INLINE int ws_quick_square_f32(ws_f32 *to, int64_t to_row, const ws_f32 *from, int64_t from_row)
{
    typedef float quad __attribute__((vector_size(16), aligned(1), may_alias));
    _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++, to += 4 * to_row)
    {
        ws_vf32 rows[4];
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++)
        {
            const ws_f32 *upper = from + i * from_row, *lower = upper + 4 * from_row;
            rows[i] =
                half ? __builtin_ia32_vinsertf128_ps256(ws_load_f32(lower), *(const quad *)(upper + 4), 0)
                     : __builtin_ia32_vinsertf128_ps256(ws_load_f32(upper), *(const quad *)lower, 1);
        }
        const ws_vf32 a = WS_MIX(rows[0], rows[1], 0, 8, 1, 9), b = WS_MIX(rows[2], rows[3], 0, 8, 1, 9),
                      c = WS_MIX(rows[0], rows[1], 2, 10, 3, 11), d = WS_MIX(rows[2], rows[3], 2, 10, 3, 11);
        ws_store_f32(to, WS_MIX(a, b, 0, 1, 8, 9));
        ws_store_f32(to + to_row, WS_MIX(a, b, 2, 3, 10, 11));
        ws_store_f32(to + 2 * to_row, WS_MIX(c, d, 0, 1, 8, 9));
        ws_store_f32(to + 3 * to_row, WS_MIX(c, d, 2, 3, 10, 11));
    }
    return 1;
}
#else
#define ws_quick_square_f32(...) 0
#endif

/* The copies set or add to `to`. `from` has dense rows, dense columns or neither, as their names say. */
#define WS_DEFINE_TILE(T, bits) \
    typedef ws_##T ws_t##T __attribute__((vector_size(WS_TILE_BYTES))); \
    typedef ws_##T ws_tu##T __attribute__((vector_size(WS_TILE_BYTES), aligned(1), may_alias)); \
    typedef bits ws_tmask_##T __attribute__((vector_size(WS_TILE_BYTES))); \
    WS_INLINE ws_t##T ws_tile_load_first_##T(const ws_##T *p, int n) \
    { \
        return WS_LOAD_FIRST_##T(p, n); \
    } \
    WS_INLINE void ws_tile_store_first_##T(ws_##T *p, ws_t##T v, int n) \
    { \
        WS_STORE_FIRST_##T(p, v, n); \
    } \
    WS_ROUTINE void ws_copy_rows_##T(ws_##T *to, int64_t to_row, const ws_##T *from, int64_t from_row, \
                                     int64_t rows, int64_t columns, int add) \
    { \
        const int rest = (int)(columns & (WS_TILE_LANES_##T - 1)); \
        for (int64_t i = 0; i < rows; i++, to += to_row, from += from_row) { \
            int64_t j = 0; \
            for (; j < columns - rest; j += WS_TILE_LANES_##T) { \
                ws_t##T v = *(const ws_tu##T *)(from + j); \
                *(ws_tu##T *)(to + j) = add ? v + *(ws_tu##T *)(to + j) : v; \
            } \
            if (!rest) continue; \
            ws_t##T v = ws_tile_load_first_##T(from + j, rest); \
            ws_tile_store_first_##T(to + j, add ? v + ws_tile_load_first_##T(to + j, rest) : v, rest); \
        } \
    } \
    WS_ROUTINE void ws_transpose_square_##T(ws_##T *to, int64_t to_row, const ws_##T *from, \
                                            int64_t from_row, int height, int width) \
    { \
        ws_t##T rows[WS_TILE_LANES_##T]; \
        _Pragma("GCC unroll 16") for (int i = 0; i < WS_TILE_LANES_##T; \
                                      i++, from += i < width ? from_row : 0) \
        { \
            if (WS_IS_WHOLE(T, height)) \
                rows[i] = *(const ws_tu##T *)from; \
            else \
                rows[i] = ws_tile_load_first_##T(from, height); \
        } \
        WS_TRADE_RUNS(T, rows, 8) \
        WS_TRADE_RUNS(T, rows, 4) \
        WS_TRADE_RUNS(T, rows, 2) \
        WS_TRADE_RUNS(T, rows, 1) \
        _Pragma("GCC unroll 16") for (int i = 0; i < WS_TILE_LANES_##T; i++, to += to_row) \
        { \
            if (i == height) return; \
            if (WS_IS_WHOLE(T, width)) \
                *(ws_tu##T *)to = rows[i]; \
            else \
                ws_tile_store_first_##T(to, rows[i], width); \
        } \
    } \
    WS_ROUTINE void ws_copy_elements_##T(ws_##T *to, int64_t to_row, int64_t to_column, const ws_##T *from, \
                                         int64_t from_row, int64_t from_column, int64_t rows, \
                                         int64_t columns, int add) \
    { \
        for (int64_t i = 0; i < rows; i++) \
            for (int64_t j = 0; j < columns; j++) { \
                ws_##T *target = to + i * to_row + j * to_column, v = from[i * from_row + j * from_column]; \
                *target = add ? *target + v : v; \
            } \
    } \
    WS_ROUTINE void ws_copy_columns_##T(ws_##T *to, int64_t to_row, const ws_##T *from, int64_t from_column, \
                                        int64_t rows, int64_t columns, int add) \
    { \
        enum { SIDE = WS_TILE_LANES_##T }; \
        ws_##T terms[SIDE * SIDE] __attribute__((aligned(64))); \
        for (int64_t j = 0; j < columns; j += SIDE) \
            for (int64_t i = 0; i < rows; i += SIDE) { \
                int height = (int)ws_clamp(rows - i, 0, SIDE), width = (int)ws_clamp(columns - j, 0, SIDE); \
                ws_##T *target = to + i * to_row + j; \
                ws_##T *square = add ? terms : target; \
                const ws_##T *source = from + j * from_column + i; \
                if (i * sizeof *from % 64 == 0) \
                    _Pragma("GCC unroll 16") for (int n = 0; n < SIDE; n++) __builtin_prefetch( \
                        (const char *)((uintptr_t)source + (SIDE + n) * from_column * sizeof *from)); \
                if (height * width <= SIDE) \
                    ws_copy_elements_##T(square, add ? SIDE : to_row, 1, source, 1, from_column, height, \
                                         width, 0); \
                else if (height < SIDE || width < SIDE || \
                         !ws_quick_square_##T(square, add ? SIDE : to_row, source, from_column)) \
                    ws_transpose_square_##T(square, add ? SIDE : to_row, source, from_column, height, \
                                            width); \
                if (add) ws_copy_rows_##T(target, to_row, terms, SIDE, height, width, 1); \
            } \
    }

WS_DEFINE_TILE(f32, int32_t)
WS_DEFINE_TILE(f64, int64_t)

#endif
