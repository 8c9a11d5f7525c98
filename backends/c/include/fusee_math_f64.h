/* Elementary functions of float64, within 4 ULP everywhere and with C99's special cases.
 *
 * The methods and conventions are those of fusee_math_f32.h. Nothing converts between float64 and int64, which AVX2
 * cannot do. tools/fit_polynomials.py writes the coefficient tables. */
#ifndef FUSEE_MATH_F64_H
#define FUSEE_MATH_F64_H

#include "fusee_bits.h"

#define FZ_INF_F64 __builtin_inf()
#define FZ_NAN_F64 __builtin_nan("")
#define FZ_PI_F64 3.141592653589793
#define FZ_LN2_F64 0.6931471805599453
#define FZ_LOG2E_F64 1.4426950408889634

/* x + FZ_ROUND_F64 rounds x to an integer and leaves it in the low bits of the sum. Unlike a cast, that is defined
 * for every x. Functions below call such a sum `rounded`. */
#define FZ_ROUND_F64 0x1.8p52

/* ---- Exponentials ---- */

/* 2^(n + offset), which must be a normal number. */
FZ_INLINE double fz_two_to_f64(double rounded, int offset) {
    return fz_from_bits_f64((fz_bits_f64(rounded) + (uint64_t)(1023 + offset)) << 52);
}

/* x 2^n, in two factors so that the result can overflow or be subnormal. */
FZ_INLINE double fz_scale_f64(double x, double rounded) {
    uint64_t both = fz_bits_f64(rounded) + 2 * 1023, first = both >> 1 << 52;
    return x * fz_from_bits_f64(first) * fz_from_bits_f64((both << 52) - first);
}

/* The same for an x near 1, unless it overflows: see `fz_scale_f32`. */
FZ_INLINE double fz_quick_scale_f64(double x, double rounded) {
    uint64_t normal = fz_bits_f64(x) + (fz_bits_f64(rounded) << 52);
    uint64_t subnormal = fz_bits_f64(fz_from_bits_f64(normal + (1074ull << 52)) + 0x1p52) - fz_bits_f64(0x1p52);
    return fz_from_bits_f64(fz_select_u64((int64_t)normal < 1ll << 52, subnormal, normal));
}

/* x - n ln 2. The first part of ln 2 is short enough for its product to be exact. */
FZ_INLINE double fz_exp_reduce_f64(double x, double rounded) {
    double n = rounded - FZ_ROUND_F64;
    return fz_mad_f64(n, -0x1.ef35793c7673p-45, fz_mad_f64(n, -0x1.62e42fefa38p-1, x));
}

static const double fz_exp_poly_f64[] = {
    1.0, 0.5000000000000011, 0.1666666666666646, 0.04166666666652853, 0.00833333333347289, 0.0013888888943806722,
    0.00019841269541691193, 2.4801493037393293e-05, 2.7557561717154263e-06, 2.7630248503731315e-07,
    2.5006404116505754e-08,
};

FZ_INLINE double fz_exp_f64(double x) {
    double rounded = fz_mad_f64(x, FZ_LOG2E_F64, FZ_ROUND_F64), r = fz_exp_reduce_f64(x, rounded);
    double y = fz_quick_scale_f64(fz_mad_f64(r, FZ_POLY_F64(r, fz_exp_poly_f64), 1), rounded);
    return fz_select_f64(x < -746, 0, fz_select_f64(x <= 0x1.62e42fefa39efp9, y, x + FZ_INF_F64));
}

static const double fz_exp2_poly_f64[] = {
    0.6931471805599453, 0.24022650695910108, 0.05550410866482173, 0.009618129107601599, 0.001333355814654456,
    0.0001540353044904508, 1.5252733635619125e-05, 1.3215438831495035e-06, 1.0178159388356947e-07,
    7.0732337460730584e-09, 4.4389574423495973e-10,
};

FZ_INLINE double fz_exp2_f64(double x) {
    double rounded = x + FZ_ROUND_F64, r = x - (rounded - FZ_ROUND_F64);
    double y = fz_quick_scale_f64(fz_mad_f64(r, FZ_POLY_F64(r, fz_exp2_poly_f64), 1), rounded);
    return fz_select_f64(x < -1076, 0, fz_select_f64(x < 1024, y, x + FZ_INF_F64));
}

static const double fz_expm1_poly_f64[] = {
    0.5, 0.16666666666666677, 0.041666666666666685, 0.008333333333321761, 0.0013888888888890824, 0.0001984126988541722,
    2.4801587287216097e-05, 2.755724510729467e-06, 2.755732171842169e-07, 2.510869224139189e-08, 2.089636609478852e-09,
};

FZ_INLINE double fz_expm1_f64(double x) {
    double rounded = fz_mad_f64(x, FZ_LOG2E_F64, FZ_ROUND_F64), r = fz_exp_reduce_f64(x, rounded);
    double half = fz_two_to_f64(rounded, -1); /* 2^n itself overflows before the result does */
    double y = 2 * fz_mad_f64(half, fz_mad_f64(r * r, FZ_POLY_F64(r, fz_expm1_poly_f64), r), half - 0.5);
    y = fz_select_f64(x < -38, -1, fz_select_f64(x > 710, FZ_INF_F64, y));
    return fz_select_f64(__builtin_fabs(x) < 0x1p-54, x, y);
}

/* ---- Hyperbolic functions ---- */

static const double fz_sinh_poly_f64[] = {
    0.16666666666666677, 0.008333333333321376, 0.0001984126988686718, 2.755724337644997e-06, 2.5109355040080756e-08,
};
static const double fz_cosh_poly_f64[] = {
    0.5000000000000012, 0.04166666666651916, 0.0013888888946153232, 2.4801490745248927e-05, 2.763101931962832e-07,
};

/* (e^a + sign e^-a) / 2 for a >= 0, by the addition formula on a = n ln 2 + r, so that nothing cancels near zero.
 * It works on a quarter of the result, as the terms would overflow early. */
FZ_INLINE double fz_hyperbolic_f64(double a, double sign) {
    double rounded = fz_mad_f64(a, FZ_LOG2E_F64, FZ_ROUND_F64), r = fz_exp_reduce_f64(a, rounded), z = r * r;
    double sinh_r = fz_mad_f64(r * z, FZ_POLY_F64(z, fz_sinh_poly_f64), r);
    double cosh_r_less_1 = z * FZ_POLY_F64(z, fz_cosh_poly_f64);
    double up = fz_two_to_f64(rounded, -3);
    double down = sign * fz_select_f64(a > 20, 0, fz_two_to_f64(2 * FZ_ROUND_F64 - rounded, -3));
    double y = 4 * (up + down + fz_mad_f64(up - down, sinh_r, (up + down) * cosh_r_less_1));
    return fz_select_f64(a > 710.5, FZ_INF_F64, y);
}

FZ_INLINE double fz_sinh_f64(double x) {
    double a = __builtin_fabs(x);
    return fz_select_f64(a < 0x1p-27, x, fz_flip_f64(fz_hyperbolic_f64(a, -1), fz_bits_f64(x)));
}

FZ_INLINE double fz_cosh_f64(double x) { return fz_hyperbolic_f64(__builtin_fabs(x), 1); }

static const double fz_tanh_poly_f64[] = {
    -0.3333333333333248, 0.1333333333278222, -0.053968252779412064, 0.021869370522919505, -0.008857302404607829,
    0.003444759728703799,
};

/* The addition formula on a = n (ln 2) / 2 + r, where the first term's tanh is (2^n - 1) / (2^n + 1). One part of
 * ln 2 is enough, since tanh flattens faster than the error in r grows. */
FZ_INLINE double fz_tanh_f64(double x) {
    double a = __builtin_fabs(x), rounded = fz_mad_f64(a, 2 * FZ_LOG2E_F64, FZ_ROUND_F64);
    double r = fz_mad_f64(rounded - FZ_ROUND_F64, -FZ_LN2_F64 / 2, a), z = r * r;
    double t = fz_mad_f64(r * z, FZ_POLY_F64(z, fz_tanh_poly_f64), r), power = fz_two_to_f64(rounded, 0);
    double y = fz_mad_f64(power + 1, t, power - 1) / fz_mad_f64(power - 1, t, power + 1);
    return fz_flip_f64(fz_select_f64(a > 19.1, 1, y), fz_bits_f64(x));
}

/* ---- Logarithms ---- */

typedef struct { double e, f; } fz_split_f64;

/* x = 2^e (1 + f) exactly, with 1 + f between sqrt(1/2) and sqrt(2), for a positive normal x. */
FZ_INLINE fz_split_f64 fz_split_normal_f64(double x) {
    uint64_t root_half = fz_bits_f64(0.7071067811865476), u = fz_bits_f64(x) + (fz_bits_f64(1) - root_half);
    double e = fz_from_bits_f64(fz_bits_f64(0x1p52) | u >> 52) - (0x1p52 + 1023);
    return (fz_split_f64){e, fz_from_bits_f64((u & ~0ull >> 12) + root_half) - 1};
}

FZ_INLINE fz_split_f64 fz_split_positive_f64(double x) {
    fz_split_f64 p = fz_split_normal_f64(fz_select_f64(x < 0x1p-1022, x * 0x1p52, x));
    p.e -= fz_select_f64(x < 0x1p-1022, 52, 0);
    return p;
}

/* y where x is positive and finite, and otherwise what any logarithm of x is. */
FZ_INLINE double fz_log_special_f64(double x, double y) {
    return fz_select_f64(x > 0, fz_select_f64(x == FZ_INF_F64, x, y), fz_select_f64(x == 0, -FZ_INF_F64, FZ_NAN_F64));
}

static const double fz_log_poly_f64[] = {
    0.6666666666666734, 0.3999999999941669, 0.2857142874202473, 0.22222198603864846, 0.1818356301081587,
    0.1531407805867236, 0.14795729063236682,
};

/* log(1 + f) - f + addend. With s = f / (2 + f), log(1 + f) is 2 atanh(s), and its leading term 2 s is f - s f. */
FZ_INLINE double fz_log_tail_f64(double f, double addend) {
    double s = f / (2 + f), z = s * s;
    return fz_mad_f64(s, fz_mad_f64(z, FZ_POLY_F64(z, fz_log_poly_f64), -f), addend);
}

FZ_INLINE double fz_log_f64(double x) {
    fz_split_f64 p = fz_split_positive_f64(x);
    return fz_log_special_f64(x, fz_mad_f64(p.e, FZ_LN2_F64, fz_log_tail_f64(p.f, p.f)));
}

FZ_INLINE double fz_log2_f64(double x) {
    fz_split_f64 p = fz_split_positive_f64(x);
    return fz_log_special_f64(x, fz_mad_f64(fz_log_tail_f64(p.f, p.f), FZ_LOG2E_F64, p.e));
}

/* log10(2) comes in two parts so that powers of ten give integers. */
FZ_INLINE double fz_log10_f64(double x) {
    fz_split_f64 p = fz_split_positive_f64(x);
    double log10_e = 0.4342944819032518;
    double small = fz_mad_f64(fz_log_tail_f64(p.f, 0), log10_e, p.e * 0x1.fef311f12b358p-46);
    return fz_log_special_f64(x, fz_mad_f64(p.e, 0x1.34413509f78p-2, fz_mad_f64(p.f, log10_e, small)));
}

/* log(1 + x) + doublings ln 2. What rounding took from 1 + x comes back as a first-order term. */
FZ_INLINE double fz_log1p_scaled_f64(double x, double doublings) {
    double u = 1 + x, lost = (x - (u - 1)) / u;
    fz_split_f64 p = fz_split_normal_f64(u);
    return fz_log_special_f64(u, fz_mad_f64(p.e + doublings, FZ_LN2_F64, p.f + fz_log_tail_f64(p.f, lost)));
}

FZ_INLINE double fz_log1p_f64(double x) { return fz_select_f64(x == 0, x, fz_log1p_scaled_f64(x, 0)); }

/* Before its square can overflow, asinh and acosh of x have become log(2 x). */
FZ_INLINE double fz_asinh_f64(double x) {
    double a = __builtin_fabs(x), t = fz_mad_f64(a, a / (1 + __builtin_sqrt(fz_mad_f64(a, a, 1))), a);
    double y = fz_log1p_scaled_f64(fz_select_f64(a > 0x1p60, a, t), fz_select_f64(a > 0x1p60, 1, 0));
    return fz_flip_f64(y, fz_bits_f64(x));
}

FZ_INLINE double fz_acosh_f64(double x) {
    double d = x - 1, t = d + __builtin_sqrt(fz_mad_f64(d, d, 2 * d));
    double y = fz_log1p_scaled_f64(fz_select_f64(x > 0x1p60, x, t), fz_select_f64(x > 0x1p60, 1, 0));
    return fz_select_f64(x < 1, FZ_NAN_F64, y);
}

FZ_INLINE double fz_atanh_f64(double x) {
    double a = __builtin_fabs(x), y = 0.5 * fz_log1p_scaled_f64(fz_mad_f64(2 * a, a / (1 - a), 2 * a), 0);
    return fz_flip_f64(fz_select_f64(a > 1, FZ_NAN_F64, y), fz_bits_f64(x));
}

/* ---- Powers and roots ---- */

/* x^y from |x|^y: the rules for a negative base, and the cases that give 1 even for a NaN or an infinity. */
FZ_INLINE double fz_pow_special_f64(double x, double y, double magnitude) {
    double b = __builtin_fabs(y), shift = fz_select_f64(b < 0x1p52, 0x1p52, 0), rounded = b + shift;
    uint64_t odd = fz_select_u64(b < 0x1p53, fz_bits_f64(rounded) << 63, 0);
    magnitude = fz_select_f64((y == 0) | (__builtin_fabs(x) == 1), 1, magnitude);
    double fractional = fz_select_f64((x < 0) & (x > -FZ_INF_F64), FZ_NAN_F64, magnitude);
    return fz_select_f64(rounded - shift == b, fz_flip_f64(magnitude, fz_bits_f64(x) & odd), fractional);
}

/* The unevaluated sum hi + lo. */
typedef struct { double hi, lo; } fz_pair_f64;

/* a + b exactly, provided that |a| >= |b| or the sum needs no rounding. */
FZ_INLINE fz_pair_f64 fz_pair_sum_f64(double a, double b) { return (fz_pair_f64){a + b, a - (a + b) + b}; }

FZ_INLINE fz_pair_f64 fz_pair_product_f64(double a, double b) {
    return (fz_pair_f64){a * b, fz_mad_exact_f64(a, b, -(a * b))};
}

static const double fz_pow_log_poly_f64[] = {
    0.40000000000002256, 0.2857142857009955, 0.22222222519941273, 0.18181784364112327, 0.15386757538534038,
    0.13256811290394363, 0.13196403691521588,
};

/* log(a) to about 63 bits, since pow magnifies its error up to 745 times. In e ln 2 + 2 s + 2/3 s^3 + s^5 P(s^2),
 * only the last term is small enough for plain arithmetic. */
FZ_INLINE fz_pair_f64 fz_pow_log_f64(double a) {
    fz_split_f64 p = fz_split_positive_f64(a);
    double inverse = 1 / (2 + p.f), s = p.f * inverse;
    double s_lo = fz_mad_exact_f64(-s, p.f, fz_mad_f64(s, -2, p.f)) * inverse;
    fz_pair_f64 z = fz_pair_product_f64(s, s), cube = fz_pair_product_f64(z.hi, s);
    fz_pair_f64 third = fz_pair_product_f64(cube.hi, 2.0 / 3), series = fz_pair_sum_f64(2 * s, third.hi);
    fz_pair_f64 sum = fz_pair_sum_f64(p.e * 0x1.62e42fefa38p-1, series.hi);
    double lo = fz_mad_f64(p.e, 0x1.ef35793c7673p-45, sum.lo + series.lo);
    lo += fz_mad_f64(fz_mad_f64(z.lo, s, cube.lo), 2.0 / 3, third.lo);
    lo = fz_mad_f64(2 * s_lo, fz_mad_f64(z.hi, z.hi, z.hi + 1), lo); /* the series' slope is 2 / (1 - s^2) */
    double two_thirds_lo = 0x1p-53 / 3;
    lo = fz_mad_f64(cube.hi, fz_mad_f64(z.hi, FZ_POLY_F64(z.hi, fz_pow_log_poly_f64), two_thirds_lo), lo);
    return fz_pair_sum_f64(sum.hi, lo);
}

/* e^(y log |x|). The last addition is the only rounding of any size, so representable results come out exact. */
FZ_INLINE double fz_pow_f64(double x, double y) {
    double a = __builtin_fabs(x);
    fz_pair_f64 log_a = fz_pow_log_f64(a);
    log_a.hi = fz_select_f64(a == 0, -FZ_INF_F64, fz_select_f64(a < FZ_INF_F64, log_a.hi, a));
    fz_pair_f64 t = fz_pair_product_f64(y, log_a.hi);
    double rounded = fz_mad_f64(t.hi, FZ_LOG2E_F64, FZ_ROUND_F64), n = rounded - FZ_ROUND_F64;
    double r = fz_mad_f64(n, -0x1.62e42fefa38p-1, t.hi);
    double r_lo = fz_mad_f64(n, -0x1.ef35793c7673p-45, fz_mad_f64(y, log_a.lo, t.lo));
    fz_pair_f64 head = fz_pair_sum_f64(1, r);
    double tail = fz_mad_f64(r * r, FZ_POLY_F64(r, fz_expm1_poly_f64), head.lo);
    double magnitude = fz_scale_f64(head.hi + fz_mad_f64(r_lo, head.hi + tail, tail), rounded);
    magnitude = fz_select_f64(t.hi < -746, 0, fz_select_f64(t.hi > 710, FZ_INF_F64, magnitude));
    return fz_pow_special_f64(x, y, magnitude);
}

static const double fz_cbrt_poly_f64[] = {
    0.9999990129721698, 0.3333202987779923, -0.11096409511853167, 0.06228821068089722, -0.04478212345048586,
    0.026951120854967245,
};

/* |x| = 2^(3 n) w, where w = 2^k (1 + f) and k is -1, 0 or 1. One step of Halley's method on an exact residual
 * triples the digits of the estimate, and lands on the root of a perfect cube. */
FZ_INLINE double fz_cbrt_f64(double x) {
    double a = __builtin_fabs(x);
    fz_split_f64 p = fz_split_positive_f64(a);
    double rounded = fz_mad_f64(p.e, 1.0 / 3, FZ_ROUND_F64), k = fz_mad_f64(rounded - FZ_ROUND_F64, -3, p.e);
    double w = (1 + p.f) * fz_two_to_f64(k + FZ_ROUND_F64, 0);
    /* The parabola through 2^(k/3) at the three values of k. */
    double cbrt_two_to_k = fz_mad_f64(k, fz_mad_f64(k, 0.02681078793948645, 0.23311026195538673), 1);
    double y = FZ_POLY_F64(p.f, fz_cbrt_poly_f64) * cbrt_two_to_k, square = y * y;
    double excess = fz_mad_f64(fz_mad_exact_f64(y, y, -square), y, fz_mad_exact_f64(square, y, -w));
    y = fz_mad_f64(-y, excess / fz_mad_f64(3, w, 2 * excess), y) * fz_two_to_f64(rounded, 0);
    return fz_select_f64((a > 0) & (a < FZ_INF_F64), fz_flip_f64(y, fz_bits_f64(x)), x);
}

/* Scaling by a power of two keeps the squares in range. */
FZ_INLINE double fz_hypot_f64(double x, double y) {
    double a = __builtin_fabs(x), b = __builtin_fabs(y);
    double scale = fz_select_f64(a + b > 0x1p450, 0x1p-600, fz_select_f64(a + b < 0x1p-450, 0x1p600, 1));
    double inverse = fz_from_bits_f64(2 * fz_bits_f64(1) - fz_bits_f64(scale)), u = a * scale, v = b * scale;
    double length = __builtin_sqrt(fz_mad_f64(u, u, v * v)) * inverse;
    return fz_select_f64((a == FZ_INF_F64) | (b == FZ_INF_F64), FZ_INF_F64, length);
}

/* ---- Trigonometric functions ---- */

/* The fz_*_near functions hold up to here. Larger angles need more digits of pi, and go to libm. */
#define FZ_TRIG_LIMIT_F64 0x1p20

/* a = n pi/2 + hi + lo. The low bits of `quadrant` are those of n. */
typedef struct { double hi, lo; uint64_t quadrant; } fz_angle_f64;

/* pi/2 in four parts. The first three have 33 bits, so their products with n are exact. */
FZ_INLINE fz_angle_f64 fz_angle_precise_f64(double a) {
    double rounded = fz_mad_f64(a, 0.6366197723675814, FZ_ROUND_F64), n = rounded - FZ_ROUND_F64;
    fz_pair_f64 coarse = fz_pair_sum_f64(fz_mad_f64(n, -0x1.921fb544p0, a), n * -0x1.0b4611a6p-34);
    fz_pair_f64 fine = fz_pair_sum_f64(coarse.hi, n * -0x1.3198a2ep-69);
    fz_pair_f64 r = fz_pair_sum_f64(fine.hi, fz_mad_f64(n, -0x1.b839a252049c1p-104, coarse.lo + fine.lo));
    return (fz_angle_f64){r.hi, r.lo, fz_bits_f64(rounded)};
}

/* Enough for sin and cos, which do without lo. With FMA, three full-width parts of pi/2 will do. */
FZ_INLINE fz_angle_f64 fz_angle_fast_f64(double a) {
    if (!FZ_FAST_FMA) return fz_angle_precise_f64(a);
    double rounded = fz_mad_f64(a, 0.6366197723675814, FZ_ROUND_F64), n = rounded - FZ_ROUND_F64;
    double r = fz_mad_f64(n, -0x1.1a62633145c07p-54, fz_mad_f64(n, -FZ_PI_F64 / 2, a));
    return (fz_angle_f64){fz_mad_f64(n, 0x1.f1976b7ed8fbcp-110, r), 0, fz_bits_f64(rounded)};
}

static const double fz_sin_poly_f64[] = {
    -0.1666666666666663, 0.00833333333332184, -0.00019841269829358533, 2.755731353851802e-06, -2.505073439009953e-08,
    1.5895433349587804e-10,
};
static const double fz_cos_poly_f64[] = {
    -0.4999999999999941, 0.04166666666648737, -0.0013888888870558125, 2.4801578638832763e-05, -2.7555240895261476e-07,
    2.0630554753365652e-09,
};

/* sin(r + quadrant pi/2). One longer polynomial would save little, and could overshoot 1. */
FZ_INLINE double fz_sin_quadrant_f64(double r, uint64_t quadrant) {
    double z = r * r, sin_r = fz_mad_f64(r * z, FZ_POLY_F64(z, fz_sin_poly_f64), r);
    double cos_r = fz_mad_f64(z, FZ_POLY_F64(z, fz_cos_poly_f64), 1);
    return fz_flip_f64(fz_select_f64((quadrant & 1) == 0, sin_r, cos_r), quadrant << 62);
}

FZ_INLINE double fz_sin_near_f64(double x) {
    fz_angle_f64 r = fz_angle_fast_f64(__builtin_fabs(x));
    return fz_flip_f64(fz_sin_quadrant_f64(r.hi, r.quadrant), fz_bits_f64(x));
}

FZ_INLINE double fz_cos_near_f64(double x) {
    fz_angle_f64 r = fz_angle_fast_f64(__builtin_fabs(x));
    return fz_sin_quadrant_f64(r.hi, r.quadrant + 1);
}

/* The errors of both polynomials add up in the quotient, which leaves no room to drop lo. */
FZ_INLINE double fz_tan_near_f64(double x) {
    fz_angle_f64 r = fz_angle_precise_f64(__builtin_fabs(x));
    double z = r.hi * r.hi, sin_r = r.hi + fz_mad_f64(r.hi * z, FZ_POLY_F64(z, fz_sin_poly_f64), r.lo);
    double cos_r = fz_mad_f64(z, FZ_POLY_F64(z, fz_cos_poly_f64), 1);
    _Bool even = (r.quadrant & 1) == 0;
    return fz_flip_f64(fz_select_f64(even, sin_r, -cos_r) / fz_select_f64(even, cos_r, sin_r), fz_bits_f64(x));
}

/* Defines fz_<name>_f64 for any angle, which branches, and fz_<name>_f64_block, which gives the same results for an
 * array and is vectorised: it goes back for the large angles only if it met one. */
#define FZ_DEFINE_TRIG_F64(name)                                                                                      \
    FZ_INLINE double fz_##name##_f64(double x) {                                                                      \
        return __builtin_fabs(x) > FZ_TRIG_LIMIT_F64 ? __builtin_##name(x) : fz_##name##_near_f64(x);                 \
    }                                                                                                                 \
    __attribute__((noinline, unused)) static void fz_##name##_f64_block(double *restrict out,                         \
                                                                        const double *restrict in, int n) {           \
        uint64_t any_large = 0;                                                                                       \
        for (int i = 0; i < n; i++) {                                                                                 \
            out[i] = fz_##name##_near_f64(in[i]);                                                                     \
            any_large |= -(uint64_t)(__builtin_fabs(in[i]) > FZ_TRIG_LIMIT_F64);                                      \
        }                                                                                                             \
        for (int i = 0; any_large && i < n; i++)                                                                      \
            if (__builtin_fabs(in[i]) > FZ_TRIG_LIMIT_F64) out[i] = __builtin_##name(in[i]);                          \
    }

FZ_DEFINE_TRIG_F64(sin)
FZ_DEFINE_TRIG_F64(cos)
FZ_DEFINE_TRIG_F64(tan)

static const double fz_asin_poly_f64[] = {
    0.16666666666665408, 0.07500000000337168, 0.04464285682819641, 0.03038195914224316, 0.022371757931150354,
    0.017359706442444302, 0.013885220021823144, 0.01216930618130237, 0.006527592853140642, 0.01952924797138894,
    -0.016225707061071733, 0.031913213596035495,
};

/* asin(a) up to 1/2. Beyond, where asin steepens, acos(a) / 2, which is asin(sqrt((1 - a) / 2)). */
FZ_INLINE double fz_asin_folded_f64(double a) {
    double z = fz_select_f64(a > 0.5, fz_mad_f64(a, -0.5, 0.5), a * a);
    double s = fz_select_f64(a > 0.5, __builtin_sqrt(z), a);
    return fz_mad_f64(s * z, FZ_POLY_F64(z, fz_asin_poly_f64), s);
}

FZ_INLINE double fz_asin_f64(double x) {
    double a = __builtin_fabs(x), p = fz_asin_folded_f64(a);
    return fz_flip_f64(fz_select_f64(a > 0.5, fz_mad_f64(p, -2, FZ_PI_F64 / 2), p), fz_bits_f64(x));
}

FZ_INLINE double fz_acos_f64(double x) {
    double a = __builtin_fabs(x), p = fz_flip_f64(fz_asin_folded_f64(a), fz_bits_f64(x));
    return fz_select_f64(a > 0.5, fz_mad_f64(p, 2, fz_select_f64(x < 0, FZ_PI_F64, 0)), FZ_PI_F64 / 2 - p);
}

static const double fz_atan_poly_f64[] = {
    -0.3333333333333186, 0.19999999999755064, -0.1428571427133216, 0.11111110678598216, -0.09090901232096024,
    0.07692212888862669, -0.06665860017318077, 0.05877305761037244, -0.05239224491957957, 0.0467392273113279,
    -0.0409257396115904, 0.034066640009278, -0.025825171350046354, 0.01697633025610242, -0.009183229665059241,
    0.0038552289520004915, -0.0011637871049532422, 0.00022295627594483497, -2.025149772726359e-05,
};

/* The angle to the nearer axis, added to or taken from that axis's own. Equal sides include 0/0 and inf/inf. */
FZ_INLINE double fz_atan2_f64(double y, double x) {
    double a = __builtin_fabs(x), b = __builtin_fabs(y);
    double t = fz_select_f64(b > a, a, b) / fz_select_f64(b > a, b, a), z = t * t;
    double p = fz_mad_f64(t * z, FZ_POLY_F64(z, fz_atan_poly_f64), t);
    p = fz_flip_f64(fz_select_f64(a == b, fz_select_f64(a == 0, 0, FZ_PI_F64 / 4), p), fz_bits_f64(x));
    double horizontal = FZ_PI_F64 / 2 - fz_flip_f64(FZ_PI_F64 / 2, fz_bits_f64(x));
    return fz_flip_f64(fz_select_f64(b > a, FZ_PI_F64 / 2 - p, horizontal + p), fz_bits_f64(y));
}

FZ_INLINE double fz_atan_f64(double x) { return fz_atan2_f64(x, 1); }

/* ---- The error function ---- */

static const double fz_erf_poly_f64[] = {
    0.12837916709551256, -0.37612638903183343, 0.11283791670936892, -0.02686617064193786, 0.005223977596450747,
    -0.0008548325465642841, 0.0001205527973954416, -1.4924447569609981e-05, 1.6443883285845759e-06,
    -1.6181601693857207e-07, 1.360488055623349e-08, -7.582998065319537e-10,
};
static const double fz_erf_tail_poly_f64[] = {
    0.7935801874438461, -0.26177904182558287, -0.04045750261182053, 0.01871814427921869, 0.0026035470460017687,
    -0.0012935949765409665, -2.531629816498201e-05, 5.086161234859593e-05, -4.523619682013762e-06,
    -3.975952879414826e-08, -1.3440007169938386e-07, 1.9430790734357574e-08, 1.2634150861394292e-08,
    -5.502628943631975e-09, 1.1172859359821452e-09, -1.410297622132047e-10, 1.0864889207601741e-11,
    -3.932224089956098e-13,
};

/* Past 1, the eighth root of erfc is gentle enough for a polynomial, and three squarings are cheaper than exp. */
FZ_INLINE double fz_erf_f64(double x) {
    double a = __builtin_fabs(x), small = fz_mad_f64(a, FZ_POLY_F64(a * a, fz_erf_poly_f64), a);
    double root8 = FZ_POLY_F64(a - 1, fz_erf_tail_poly_f64), root4 = root8 * root8, root2 = root4 * root4;
    double large = fz_select_f64(a > 6, 1, fz_mad_f64(-root2, root2, 1));
    return fz_flip_f64(fz_select_f64(a < 1, small, large), fz_bits_f64(x));
}

#endif
