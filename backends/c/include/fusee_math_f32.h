/* Elementary functions of float32, within 4 ULP everywhere and with C99's special cases.
 *
 * Each is straight-line code that a compiler can vectorise: it computes every case, garbage included, and selects.
 * A NaN fails the comparisons that would replace it, so it flows through the arithmetic to the result.
 * tools/fit_polynomials.py writes the coefficient tables. */
#ifndef FUSEE_MATH_F32_H
#define FUSEE_MATH_F32_H

#include "fusee_bits.h"

#define FZ_INF_F32 __builtin_inff()
#define FZ_NAN_F32 __builtin_nanf("")
#define FZ_PI_F32 3.1415927f
#define FZ_LN2_F32 0.6931472f
#define FZ_LOG2E_F32 1.442695f

/* x + FZ_ROUND_F32 rounds x to an integer and leaves it in the low bits of the sum. Unlike a cast, that is defined
 * for every x. Functions below call such a sum `rounded`. */
#define FZ_ROUND_F32 0x1.8p23f

/* ---- Exponentials ---- */

/* 2^(n + offset), which must be a normal number. */
FZ_INLINE float fz_two_to_f32(float rounded, int offset) {
    return fz_from_bits_f32((fz_bits_f32(rounded) + (uint32_t)(127 + offset)) << 23);
}

/* x 2^n for an x near 1, unless that overflows. A multiplication that underflows takes a hundred cycles, so a
 * subnormal is made by rounding its multiple of the smallest one to an integer. */
FZ_INLINE float fz_scale_f32(float x, float rounded) {
    uint32_t normal = fz_bits_f32(x) + (fz_bits_f32(rounded) << 23);
    uint32_t subnormal = fz_bits_f32(fz_from_bits_f32(normal + (149u << 23)) + 0x1p23f) - fz_bits_f32(0x1p23f);
    return fz_from_bits_f32(fz_select_u32((int32_t)normal < 1 << 23, subnormal, normal));
}

/* x - n ln 2. The first part of ln 2 is short enough for its product to be exact. */
FZ_INLINE float fz_exp_reduce_f32(float x, float rounded) {
    float n = rounded - FZ_ROUND_F32;
    return fz_mad_f32(n, -0x1.7f7d1cp-20f, fz_mad_f32(n, -0x1.62e4p-1f, x));
}

static const float fz_exp_poly_f32[] = {
    0.9999997f, 0.49999148f, 0.16667654f, 0.041898157f, 0.008289203f,
};

FZ_INLINE float fz_exp_f32(float x) {
    float rounded = fz_mad_f32(x, FZ_LOG2E_F32, FZ_ROUND_F32), r = fz_exp_reduce_f32(x, rounded);
    float y = fz_scale_f32(fz_mad_f32(r, FZ_POLY_F32(r, fz_exp_poly_f32), 1), rounded);
    return fz_select_f32(x < -104, 0, fz_select_f32(x <= 0x1.62e42ep6f, y, x + FZ_INF_F32));
}

static const float fz_exp2_poly_f32[] = {
    0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269407f,
};

FZ_INLINE float fz_exp2_f32(float x) {
    float rounded = x + FZ_ROUND_F32, r = x - (rounded - FZ_ROUND_F32);
    float y = fz_scale_f32(fz_mad_f32(r, FZ_POLY_F32(r, fz_exp2_poly_f32), 1), rounded);
    return fz_select_f32(x < -151, 0, fz_select_f32(x < 128, y, x + FZ_INF_F32));
}

static const float fz_expm1_poly_f32[] = {
    0.49999997f, 0.16666546f, 0.041667435f, 0.008366259f, 0.0013870646f,
};

FZ_INLINE float fz_expm1_f32(float x) {
    float rounded = fz_mad_f32(x, FZ_LOG2E_F32, FZ_ROUND_F32), r = fz_exp_reduce_f32(x, rounded);
    float half = fz_two_to_f32(rounded, -1); /* 2^n itself overflows before the result does */
    float y = 2 * fz_mad_f32(half, fz_mad_f32(r * r, FZ_POLY_F32(r, fz_expm1_poly_f32), r), half - 0.5f);
    y = fz_select_f32(x < -18, -1, fz_select_f32(x > 89, FZ_INF_F32, y));
    return fz_select_f32(__builtin_fabsf(x) < 0x1p-25f, x, y);
}

/* ---- Hyperbolic functions ---- */

static const float fz_sinh_poly_f32[] = {
    0.16666667f, 0.008333175f, 0.00019974116f,
};
static const float fz_cosh_poly_f32[] = {
    0.5f, 0.04166646f, 0.0013935452f,
};

/* (e^a + sign e^-a) / 2 for a >= 0, by the addition formula on a = n ln 2 + r, so that nothing cancels near zero.
 * It works on a quarter of the result, as the terms would overflow early. */
FZ_INLINE float fz_hyperbolic_f32(float a, float sign) {
    float rounded = fz_mad_f32(a, FZ_LOG2E_F32, FZ_ROUND_F32), r = fz_exp_reduce_f32(a, rounded), z = r * r;
    float sinh_r = fz_mad_f32(r * z, FZ_POLY_F32(z, fz_sinh_poly_f32), r);
    float cosh_r_less_1 = z * FZ_POLY_F32(z, fz_cosh_poly_f32);
    float up = fz_two_to_f32(rounded, -3);
    float down = sign * fz_select_f32(a > 20, 0, fz_two_to_f32(2 * FZ_ROUND_F32 - rounded, -3));
    float y = 4 * (up + down + fz_mad_f32(up - down, sinh_r, (up + down) * cosh_r_less_1));
    return fz_select_f32(a > 89.5f, FZ_INF_F32, y);
}

FZ_INLINE float fz_sinh_f32(float x) {
    float a = __builtin_fabsf(x);
    return fz_select_f32(a < 0x1p-12f, x, fz_flip_f32(fz_hyperbolic_f32(a, -1), fz_bits_f32(x)));
}

FZ_INLINE float fz_cosh_f32(float x) { return fz_hyperbolic_f32(__builtin_fabsf(x), 1); }

static const float fz_tanh_poly_f32[] = {
    -0.3333127f, 0.13110477f,
};

/* The addition formula on a = n (ln 2) / 2 + r, where the first term's tanh is (2^n - 1) / (2^n + 1). One part of
 * ln 2 is enough, since tanh flattens faster than the error in r grows. */
FZ_INLINE float fz_tanh_f32(float x) {
    float a = __builtin_fabsf(x), rounded = fz_mad_f32(a, 2 * FZ_LOG2E_F32, FZ_ROUND_F32);
    float r = fz_mad_f32(rounded - FZ_ROUND_F32, -FZ_LN2_F32 / 2, a), z = r * r;
    float t = fz_mad_f32(r * z, FZ_POLY_F32(z, fz_tanh_poly_f32), r), power = fz_two_to_f32(rounded, 0);
    float y = fz_mad_f32(power + 1, t, power - 1) / fz_mad_f32(power - 1, t, power + 1);
    return fz_flip_f32(fz_select_f32(a > 9.1f, 1, y), fz_bits_f32(x));
}

/* ---- Logarithms ---- */

typedef struct { float e, f; } fz_split_f32;

/* x = 2^e (1 + f) exactly, with 1 + f between sqrt(1/2) and sqrt(2), for a positive normal x. */
FZ_INLINE fz_split_f32 fz_split_normal_f32(float x) {
    uint32_t root_half = fz_bits_f32(0.70710677f), u = fz_bits_f32(x) - root_half;
    return (fz_split_f32){(float)((int32_t)u >> 23), fz_from_bits_f32((u & 0x7fffff) + root_half) - 1};
}

FZ_INLINE fz_split_f32 fz_split_positive_f32(float x) {
    fz_split_f32 p = fz_split_normal_f32(fz_select_f32(x < 0x1p-126f, x * 0x1p23f, x));
    p.e -= fz_select_f32(x < 0x1p-126f, 23, 0);
    return p;
}

/* y where x is positive and finite, and otherwise what any logarithm of x is. */
FZ_INLINE float fz_log_special_f32(float x, float y) {
    return fz_select_f32(x > 0, fz_select_f32(x == FZ_INF_F32, x, y), fz_select_f32(x == 0, -FZ_INF_F32, FZ_NAN_F32));
}

static const float fz_log_poly_f32[] = {
    -0.4999999f, 0.33333948f, -0.2500178f, 0.19962141f, -0.16570206f, 0.14917217f, -0.14308639f, 0.087374106f,
};

/* log(1 + f) - f + addend. */
FZ_INLINE float fz_log_tail_f32(float f, float addend) {
    return fz_mad_f32(f * f, FZ_POLY_F32(f, fz_log_poly_f32), addend);
}

FZ_INLINE float fz_log_f32(float x) {
    fz_split_f32 p = fz_split_positive_f32(x);
    return fz_log_special_f32(x, fz_mad_f32(p.e, FZ_LN2_F32, fz_log_tail_f32(p.f, p.f)));
}

FZ_INLINE float fz_log2_f32(float x) {
    fz_split_f32 p = fz_split_positive_f32(x);
    return fz_log_special_f32(x, fz_mad_f32(fz_log_tail_f32(p.f, p.f), FZ_LOG2E_F32, p.e));
}

/* log10(2) comes in two parts so that powers of ten give integers. */
FZ_INLINE float fz_log10_f32(float x) {
    fz_split_f32 p = fz_split_positive_f32(x);
    float log10_e = 0.4342945f;
    float small = fz_mad_f32(fz_log_tail_f32(p.f, 0), log10_e, p.e * -0x1.95ec1p-19f);
    return fz_log_special_f32(x, fz_mad_f32(p.e, 0x1.3442p-2f, fz_mad_f32(p.f, log10_e, small)));
}

/* log(1 + x) + doublings ln 2. What rounding took from 1 + x comes back as a first-order term. */
FZ_INLINE float fz_log1p_scaled_f32(float x, float doublings) {
    float u = 1 + x, lost = (x - (u - 1)) / u;
    fz_split_f32 p = fz_split_normal_f32(u);
    return fz_log_special_f32(u, fz_mad_f32(p.e + doublings, FZ_LN2_F32, p.f + fz_log_tail_f32(p.f, lost)));
}

FZ_INLINE float fz_log1p_f32(float x) { return fz_select_f32(x == 0, x, fz_log1p_scaled_f32(x, 0)); }

/* Before its square can overflow, asinh and acosh of x have become log(2 x). */
FZ_INLINE float fz_asinh_f32(float x) {
    float a = __builtin_fabsf(x), t = fz_mad_f32(a, a / (1 + __builtin_sqrtf(fz_mad_f32(a, a, 1))), a);
    float y = fz_log1p_scaled_f32(fz_select_f32(a > 0x1p30f, a, t), fz_select_f32(a > 0x1p30f, 1, 0));
    return fz_flip_f32(y, fz_bits_f32(x));
}

FZ_INLINE float fz_acosh_f32(float x) {
    float d = x - 1, t = d + __builtin_sqrtf(fz_mad_f32(d, d, 2 * d));
    float y = fz_log1p_scaled_f32(fz_select_f32(x > 0x1p30f, x, t), fz_select_f32(x > 0x1p30f, 1, 0));
    return fz_select_f32(x < 1, FZ_NAN_F32, y);
}

FZ_INLINE float fz_atanh_f32(float x) {
    float a = __builtin_fabsf(x), y = 0.5f * fz_log1p_scaled_f32(fz_mad_f32(2 * a, a / (1 - a), 2 * a), 0);
    return fz_flip_f32(fz_select_f32(a > 1, FZ_NAN_F32, y), fz_bits_f32(x));
}

/* ---- Powers and roots ---- */

/* x^y from |x|^y: the rules for a negative base, and the cases that give 1 even for a NaN or an infinity. */
FZ_INLINE float fz_pow_special_f32(float x, float y, float magnitude) {
    float b = __builtin_fabsf(y), shift = fz_select_f32(b < 0x1p23f, 0x1p23f, 0), rounded = b + shift;
    uint32_t odd = fz_select_u32(b < 0x1p24f, fz_bits_f32(rounded) << 31, 0);
    magnitude = fz_select_f32((y == 0) | (__builtin_fabsf(x) == 1), 1, magnitude);
    float fractional = fz_select_f32((x < 0) & (x > -FZ_INF_F32), FZ_NAN_F32, magnitude);
    return fz_select_f32(rounded - shift == b, fz_flip_f32(magnitude, fz_bits_f32(x) & odd), fractional);
}

static const double fz_pow_log2_poly_f32[] = {
    2.8853900817900997, 0.9617966733235659, 0.5770835886656777, 0.41167248488228086, 0.3407346446892818,
};
static const double fz_pow_exp2_poly_f32[] = {
    0.6931472028551577, 0.24022647913682252, 0.05550332471144277, 0.009618437349746043, 0.0013398874385426513,
    0.00015353364316054438,
};

/* 2^(y log2 |x|) in float64, which has room for the error that y magnifies. Representable results come out exact. */
FZ_INLINE float fz_pow_f32(float x, float y) {
    float a = __builtin_fabsf(x);
    fz_split_f32 p = fz_split_positive_f32(a);
    double e = fz_select_f32(a == 0, -FZ_INF_F32, fz_select_f32(a < FZ_INF_F32, p.e, a));
    double f = p.f, s = f / (2 + f);
    double t = (double)y * fz_mad_f64(s, FZ_POLY_F64(s * s, fz_pow_log2_poly_f32), e);
    double shift = 0x1.8p52 + 1023, rounded = t + shift, r = t - (rounded - shift);
    double power = fz_from_bits_f64(fz_bits_f64(rounded) << 52);
    float magnitude = (float)(fz_mad_f64(r, FZ_POLY_F64(r, fz_pow_exp2_poly_f32), 1) * power);
    magnitude = fz_select_f32((float)t < -151, 0, fz_select_f32((float)t > 129, FZ_INF_F32, magnitude));
    return fz_pow_special_f32(x, y, magnitude);
}

static const float fz_cbrt_poly_f32[] = {
    0.99989057f, 0.3387089f, -0.107471645f,
};

/* |x| = 2^(3 n) w, where w = 2^k (1 + f) and k is -1, 0 or 1. One step of Halley's method on an exact residual
 * triples the digits of the estimate, and lands on the root of a perfect cube. */
FZ_INLINE float fz_cbrt_f32(float x) {
    float a = __builtin_fabsf(x);
    fz_split_f32 p = fz_split_positive_f32(a);
    float rounded = fz_mad_f32(p.e, 1.0f / 3, FZ_ROUND_F32), k = fz_mad_f32(rounded - FZ_ROUND_F32, -3, p.e);
    float w = (1 + p.f) * fz_two_to_f32(k + FZ_ROUND_F32, 0);
    /* The parabola through 2^(k/3) at the three values of k. */
    float cbrt_two_to_k = fz_mad_f32(k, fz_mad_f32(k, 0.026810788f, 0.23311026f), 1);
    float y = FZ_POLY_F32(p.f, fz_cbrt_poly_f32) * cbrt_two_to_k, square = y * y;
    float excess = fz_mad_f32(fz_mad_exact_f32(y, y, -square), y, fz_mad_exact_f32(square, y, -w));
    y = fz_mad_f32(-y, excess / fz_mad_f32(3, w, 2 * excess), y) * fz_two_to_f32(rounded, 0);
    return fz_select_f32((a > 0) & (a < FZ_INF_F32), fz_flip_f32(y, fz_bits_f32(x)), x);
}

/* Scaling by a power of two keeps the squares in range. */
FZ_INLINE float fz_hypot_f32(float x, float y) {
    float a = __builtin_fabsf(x), b = __builtin_fabsf(y);
    float scale = fz_select_f32(a + b > 0x1p50f, 0x1p-90f, fz_select_f32(a + b < 0x1p-50f, 0x1p90f, 1));
    float inverse = fz_from_bits_f32(2 * fz_bits_f32(1) - fz_bits_f32(scale)), u = a * scale, v = b * scale;
    float length = __builtin_sqrtf(fz_mad_f32(u, u, v * v)) * inverse;
    return fz_select_f32((a == FZ_INF_F32) | (b == FZ_INF_F32), FZ_INF_F32, length);
}

/* ---- Trigonometric functions ---- */

/* The fz_*_near functions hold up to here. Larger angles need more digits of pi, and go to libm. */
#define FZ_TRIG_LIMIT_F32 0x1p18f

/* a = n pi/2 + hi + lo. The low bits of `quadrant` are those of n. */
typedef struct { float hi, lo; uint32_t quadrant; } fz_angle_f32;

/* In float64, with pi/2 in two parts. The first is short enough for its product with n to be exact. */
FZ_INLINE fz_angle_f32 fz_angle_precise_f32(float a) {
    float rounded = fz_mad_f32(a, 0.63661975f, FZ_ROUND_F32);
    double n = rounded - FZ_ROUND_F32;
    double r = fz_mad_f64(n, -0x1.0b4611a626331p-34, fz_mad_f64(n, -0x1.921fb544p0, a));
    return (fz_angle_f32){(float)r, (float)(r - (double)(float)r), fz_bits_f32(rounded)};
}

/* Enough for sin and cos, which do without lo. With FMA, three full-width parts of pi/2 will do. */
FZ_INLINE fz_angle_f32 fz_angle_fast_f32(float a) {
    if (!FZ_FAST_FMA) return fz_angle_precise_f32(a);
    float rounded = fz_mad_f32(a, 0.63661975f, FZ_ROUND_F32), n = rounded - FZ_ROUND_F32;
    float r = fz_mad_f32(n, 0x1.777a5cp-25f, fz_mad_f32(n, -FZ_PI_F32 / 2, a));
    return (fz_angle_f32){fz_mad_f32(n, 0x1.ee59dap-50f, r), 0, fz_bits_f32(rounded)};
}

static const float fz_sin_poly_f32[] = {
    -0.16666652f, 0.008332011f, -0.00019495051f,
};
static const float fz_cos_poly_f32[] = {
    -0.4999986f, 0.04165428f, -0.0013572287f,
};

/* sin(r + quadrant pi/2). One longer polynomial would save little, and could overshoot 1. */
FZ_INLINE float fz_sin_quadrant_f32(float r, uint32_t quadrant) {
    float z = r * r, sin_r = fz_mad_f32(r * z, FZ_POLY_F32(z, fz_sin_poly_f32), r);
    float cos_r = fz_mad_f32(z, FZ_POLY_F32(z, fz_cos_poly_f32), 1);
    return fz_flip_f32(fz_select_f32((quadrant & 1) == 0, sin_r, cos_r), quadrant << 30);
}

FZ_INLINE float fz_sin_near_f32(float x) {
    fz_angle_f32 r = fz_angle_fast_f32(__builtin_fabsf(x));
    return fz_flip_f32(fz_sin_quadrant_f32(r.hi, r.quadrant), fz_bits_f32(x));
}

FZ_INLINE float fz_cos_near_f32(float x) {
    fz_angle_f32 r = fz_angle_fast_f32(__builtin_fabsf(x));
    return fz_sin_quadrant_f32(r.hi, r.quadrant + 1);
}

/* The errors of both polynomials add up in the quotient, which leaves no room to drop lo. */
FZ_INLINE float fz_tan_near_f32(float x) {
    fz_angle_f32 r = fz_angle_precise_f32(__builtin_fabsf(x));
    float z = r.hi * r.hi, sin_r = r.hi + fz_mad_f32(r.hi * z, FZ_POLY_F32(z, fz_sin_poly_f32), r.lo);
    float cos_r = fz_mad_f32(z, FZ_POLY_F32(z, fz_cos_poly_f32), 1);
    _Bool even = (r.quadrant & 1) == 0;
    return fz_flip_f32(fz_select_f32(even, sin_r, -cos_r) / fz_select_f32(even, cos_r, sin_r), fz_bits_f32(x));
}

/* Defines fz_<name>_f32 for any angle, which branches, and fz_<name>_f32_block, which gives the same results for an
 * array and is vectorised: it goes back for the large angles only if it met one. */
#define FZ_DEFINE_TRIG_F32(name)                                                                                      \
    FZ_INLINE float fz_##name##_f32(float x) {                                                                        \
        return __builtin_fabsf(x) > FZ_TRIG_LIMIT_F32 ? __builtin_##name##f(x) : fz_##name##_near_f32(x);             \
    }                                                                                                                 \
    __attribute__((noinline, unused)) static void fz_##name##_f32_block(float *restrict out,                          \
                                                                        const float *restrict in, int n) {            \
        uint32_t any_large = 0;                                                                                       \
        for (int i = 0; i < n; i++) {                                                                                 \
            out[i] = fz_##name##_near_f32(in[i]);                                                                     \
            any_large |= -(uint32_t)(__builtin_fabsf(in[i]) > FZ_TRIG_LIMIT_F32);                                     \
        }                                                                                                             \
        for (int i = 0; any_large && i < n; i++)                                                                      \
            if (__builtin_fabsf(in[i]) > FZ_TRIG_LIMIT_F32) out[i] = __builtin_##name##f(in[i]);                      \
    }

FZ_DEFINE_TRIG_F32(sin)
FZ_DEFINE_TRIG_F32(cos)
FZ_DEFINE_TRIG_F32(tan)

static const float fz_asin_poly_f32[] = {
    0.16666752f, 0.074953094f, 0.04546915f, 0.024184778f, 0.042158306f,
};

/* asin(a) up to 1/2. Beyond, where asin steepens, acos(a) / 2, which is asin(sqrt((1 - a) / 2)). */
FZ_INLINE float fz_asin_folded_f32(float a) {
    float z = fz_select_f32(a > 0.5f, fz_mad_f32(a, -0.5f, 0.5f), a * a);
    float s = fz_select_f32(a > 0.5f, __builtin_sqrtf(z), a);
    return fz_mad_f32(s * z, FZ_POLY_F32(z, fz_asin_poly_f32), s);
}

FZ_INLINE float fz_asin_f32(float x) {
    float a = __builtin_fabsf(x), p = fz_asin_folded_f32(a);
    return fz_flip_f32(fz_select_f32(a > 0.5f, fz_mad_f32(p, -2, FZ_PI_F32 / 2), p), fz_bits_f32(x));
}

FZ_INLINE float fz_acos_f32(float x) {
    float a = __builtin_fabsf(x), p = fz_flip_f32(fz_asin_folded_f32(a), fz_bits_f32(x));
    return fz_select_f32(a > 0.5f, fz_mad_f32(p, 2, fz_select_f32(x < 0, FZ_PI_F32, 0)), FZ_PI_F32 / 2 - p);
}

static const float fz_atan_poly_f32[] = {
    -0.33333153f, 0.19993769f, -0.14211024f, 0.10665893f, -0.075519934f, 0.043209426f, -0.01636652f, 0.0029203598f,
};

/* The angle to the nearer axis, added to or taken from that axis's own. Equal sides include 0/0 and inf/inf. */
FZ_INLINE float fz_atan2_f32(float y, float x) {
    float a = __builtin_fabsf(x), b = __builtin_fabsf(y);
    float t = fz_select_f32(b > a, a, b) / fz_select_f32(b > a, b, a), z = t * t;
    float p = fz_mad_f32(t * z, FZ_POLY_F32(z, fz_atan_poly_f32), t);
    p = fz_flip_f32(fz_select_f32(a == b, fz_select_f32(a == 0, 0, FZ_PI_F32 / 4), p), fz_bits_f32(x));
    float horizontal = FZ_PI_F32 / 2 - fz_flip_f32(FZ_PI_F32 / 2, fz_bits_f32(x));
    return fz_flip_f32(fz_select_f32(b > a, FZ_PI_F32 / 2 - p, horizontal + p), fz_bits_f32(y));
}

FZ_INLINE float fz_atan_f32(float x) { return fz_atan2_f32(x, 1); }

/* ---- The error function ---- */

static const float fz_erf_poly_f32[] = {
    0.12837912f, -0.37612322f, 0.112801455f, -0.026710276f, 0.004916276f, -0.00056259235f,
};
static const float fz_erf_tail_poly_f32[] = {
    0.7935802f, -0.26177913f, -0.040449485f, 0.018655369f, 0.0027885356f, -0.0015478011f, 0.00014469195f,
};

/* Past 1, the eighth root of erfc is gentle enough for a polynomial, and three squarings are cheaper than exp. */
FZ_INLINE float fz_erf_f32(float x) {
    float a = __builtin_fabsf(x), small = fz_mad_f32(a, FZ_POLY_F32(a * a, fz_erf_poly_f32), a);
    float root8 = FZ_POLY_F32(a - 1, fz_erf_tail_poly_f32), root4 = root8 * root8, root2 = root4 * root4;
    float large = fz_select_f32(a > 4, 1, fz_mad_f32(-root2, root2, 1));
    return fz_flip_f32(fz_select_f32(a < 1, small, large), fz_bits_f32(x));
}

#endif
