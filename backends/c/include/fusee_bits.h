/* Bit casts, multiply-adds, polynomials and 16-bit floats: the ground that kernels and the maths headers stand on.
 * Everything is scalar code that the compiler can inline into a loop and vectorise. */
#ifndef FUSEE_BITS_H
#define FUSEE_BITS_H

#include <stdint.h>

/* Rounding by adding and subtracting a large constant does not survive reassociation. Contraction is harmless. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
#error "fusee's maths needs IEEE arithmetic: build without -ffast-math and -fassociative-math"
#endif

#define FZ_INLINE static inline __attribute__((always_inline, unused))

/* Unrolls a short loop whole. Given gcc's pragma, clang does so too late to vectorise the loop around it. */
#ifdef __clang__
#define FZ_UNROLL _Pragma("clang loop unroll(full)")
#else
#define FZ_UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__aarch64__)
#define FZ_FAST_FMA 1
#else
#define FZ_FAST_FMA 0
#endif

FZ_INLINE uint32_t fz_bits_f32(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
FZ_INLINE uint64_t fz_bits_f64(double x) { return (union { double f; uint64_t u; }){.f = x}.u; }
FZ_INLINE float fz_from_bits_f32(uint32_t u) { return (union { float f; uint32_t u; }){.u = u}.f; }
FZ_INLINE double fz_from_bits_f64(uint64_t u) { return (union { double f; uint64_t u; }){.u = u}.f; }

/* condition ? a : b. Masks keep a loop body in one block. Given ternaries, gcc copies the code that follows into
 * their arms, which makes the vectorised loop slower. */
FZ_INLINE uint32_t fz_select_u32(_Bool condition, uint32_t a, uint32_t b) {
    uint32_t mask = -(uint32_t)condition;
    return (a & mask) | (b & ~mask);
}
FZ_INLINE uint64_t fz_select_u64(_Bool condition, uint64_t a, uint64_t b) {
    uint64_t mask = -(uint64_t)condition;
    return (a & mask) | (b & ~mask);
}
FZ_INLINE float fz_select_f32(_Bool condition, float a, float b) {
    return fz_from_bits_f32(fz_select_u32(condition, fz_bits_f32(a), fz_bits_f32(b)));
}
FZ_INLINE double fz_select_f64(_Bool condition, double a, double b) {
    return fz_from_bits_f64(fz_select_u64(condition, fz_bits_f64(a), fz_bits_f64(b)));
}

/* x, negated if the top bit of `bits` is set. */
FZ_INLINE float fz_flip_f32(float x, uint32_t bits) { return fz_from_bits_f32(fz_bits_f32(x) ^ (bits & 1u << 31)); }
FZ_INLINE double fz_flip_f64(double x, uint64_t bits) { return fz_from_bits_f64(fz_bits_f64(x) ^ (bits & 1ull << 63)); }

/* fz_mad is a * b + c, rounded once or twice, whichever is faster. fz_mad_exact never rounds the product, and is
 * for a c that nearly cancels it: fz_mad_exact(a, b, -(a * b)) is the rounding error of a * b. */
#if FZ_FAST_FMA
FZ_INLINE float fz_mad_f32(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FZ_INLINE double fz_mad_f64(double a, double b, double c) { return __builtin_fma(a, b, c); }
FZ_INLINE float fz_mad_exact_f32(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FZ_INLINE double fz_mad_exact_f64(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
FZ_INLINE float fz_mad_f32(float a, float b, float c) { return a * b + c; }
FZ_INLINE double fz_mad_f64(double a, double b, double c) { return a * b + c; }
FZ_INLINE float fz_mad_exact_f32(float a, float b, float c) { return (float)((double)a * (double)b + (double)c); }
FZ_INLINE double fz_mad_exact_f64(double a, double b, double c) {
    /* Dekker's product, good to about 2^-103. Splitting with a mask cannot overflow, as splitting by scaling can. */
    double a_hi = fz_from_bits_f64(fz_bits_f64(a) & ~0ull << 27), a_lo = a - a_hi;
    double b_hi = fz_from_bits_f64(fz_bits_f64(b) & ~0ull << 27), b_lo = b - b_hi;
    return a_hi * b_hi + c + a_hi * b_lo + a_lo * b_hi + a_lo * b_lo;
}
#endif

/* c[0] + c[1] x + c[2] x^2 + ... for a constant array c. The loops unroll, so no table is left to look up. */
#define FZ_POLY_F32(x, c) fz_poly_f32(x, c, (int)(sizeof(c) / sizeof(float)))
#define FZ_POLY_F64(x, c) fz_poly_f64(x, c, (int)(sizeof(c) / sizeof(double)))

FZ_INLINE float fz_poly_f32(float x, const float *c, int n) {
    float sum = c[n - 1];
    FZ_UNROLL
    for (int i = n - 2; i >= 0; i--) sum = fz_mad_f32(sum, x, c[i]);
    return sum;
}

FZ_INLINE double fz_poly_f64(double x, const double *c, int n) {
    double sum = c[n - 1];
    FZ_UNROLL
    for (int i = n - 2; i >= 0; i--) sum = fz_mad_f64(sum, x, c[i]);
    return sum;
}

/* The 16-bit floats, held as their bits. Narrowing rounds to nearest, ties to even, and makes a NaN quiet. */

FZ_INLINE float fz_f16_to_f32(uint16_t h) {
    int32_t magnitude = h & 0x7fff;
    uint32_t rebias = fz_select_u32(magnitude >= 0x7c00, (255u - 31) << 23, (127u - 15) << 23);
    float normal = fz_from_bits_f32(((uint32_t)magnitude << 13) + rebias);
    return fz_flip_f32(fz_select_f32(magnitude < 0x400, (float)magnitude * 0x1p-24f, normal), (uint32_t)h << 16);
}

/* Adding a power of two whose last place is the float16's makes the hardware round. The sum's low bits are then the
 * float16's significand, and a carry out of them runs into the exponent, up to infinity. */
FZ_INLINE uint16_t fz_f32_to_f16(float x) {
    float a = __builtin_fabsf(x);
    uint32_t exponent = fz_bits_f32(fz_select_f32(a < 0x1p-14f, 0x1p-14f, a)) & 0xffu << 23;
    uint32_t significand = fz_bits_f32(a + fz_from_bits_f32(exponent + (13u << 23))) & 0xfff;
    uint32_t finite = ((exponent - fz_bits_f32(0x1p-14f)) >> 13) + significand;
    uint32_t other = fz_select_u32(a != a, 0x7e00 | (fz_bits_f32(a) >> 13 & 0x1ff), 0x7c00);
    return (uint16_t)(fz_select_u32(a < 0x1p16f, finite, other) | (fz_bits_f32(x) >> 16 & 0x8000));
}

/* Compilers don't vectorise with x86's conversion instructions, and the header of intrinsics is slow to parse. */
#ifdef __F16C__
#define FZ_BY_EIGHTS(instruction, From, To)                        \
    for (; done + 8 <= n; done += 8) {                             \
        From given __attribute__((vector_size(8 * sizeof(From)))); \
        To made __attribute__((vector_size(8 * sizeof(To))));      \
        __builtin_memcpy(&given, in + done, sizeof given);         \
        __asm__(instruction " %1, %0" : "=x"(made) : "x"(given));  \
        __builtin_memcpy(out + done, &made, sizeof made);          \
    }
#else
#define FZ_BY_EIGHTS(instruction, From, To)
#endif
#define FZ_DEFINE_CONVERSION_BLOCK(name, instruction, From, To)                                                   \
    __attribute__((noinline, unused)) static void name##_each(To *restrict out, const From *restrict in, int n) { \
        for (int i = 0; i < n; i++) out[i] = name(in[i]);                                                         \
    }                                                                                                             \
    FZ_INLINE void name##_block(To *restrict out, const From *restrict in, int n) {                               \
        int done = 0;                                                                                             \
        FZ_BY_EIGHTS(instruction, From, To)                                                                       \
        if (done < n) name##_each(out + done, in + done, n - done);                                               \
    }
FZ_DEFINE_CONVERSION_BLOCK(fz_f16_to_f32, "vcvtph2ps", uint16_t, float)
FZ_DEFINE_CONVERSION_BLOCK(fz_f32_to_f16, "vcvtps2ph $0,", float, uint16_t)

/* Narrowing and widening again, in under half the steps. Scaling up and back makes what is too large infinite. */
FZ_INLINE float fz_round_to_f16(float x) {
    int32_t exponent = (int32_t)(fz_bits_f32(x) & 0xffu << 23), least = (127 - 14) << 23, most = (127 + 16) << 23;
    exponent = exponent < least ? least : exponent;
    float shifter = fz_from_bits_f32((uint32_t)(exponent > most ? most : exponent) + (13u << 23));
    return fz_flip_f32((__builtin_fabsf(x) + shifter - shifter) * 0x1p112f * 0x1p-112f, fz_bits_f32(x));
}

/* Not by way of float32, which would round twice. */
FZ_INLINE uint16_t fz_f64_to_f16(double x) {
    double a = __builtin_fabs(x);
    uint64_t exponent = fz_bits_f64(fz_select_f64(a < 0x1p-14, 0x1p-14, a)) & 0x7ffull << 52;
    uint64_t significand = fz_bits_f64(a + fz_from_bits_f64(exponent + (42ull << 52))) & 0xfff;
    uint64_t finite = ((exponent - fz_bits_f64(0x1p-14)) >> 42) + significand;
    uint64_t other = fz_select_u64(a != a, 0x7e00 | (fz_bits_f64(a) >> 42 & 0x1ff), 0x7c00);
    return (uint16_t)(fz_select_u64(a < 0x1p16, finite, other) | (fz_bits_f64(x) >> 48 & 0x8000));
}

FZ_INLINE float fz_bf16_to_f32(uint16_t h) { return fz_from_bits_f32((uint32_t)h << 16); }

FZ_INLINE uint16_t fz_f32_to_bf16(float x) {
    uint32_t u = fz_bits_f32(x);
    return (uint16_t)(fz_select_u32(x != x, u | 1u << 22, u + 0x7fff + (u >> 16 & 1)) >> 16);
}

#endif
