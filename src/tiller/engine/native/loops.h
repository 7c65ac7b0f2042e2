/* What the formulas of generated loops call. The float functions have no branches or tables, so that loops over them
   vectorise, and are right to a few units in the last place. Doubles go to libm. */
#include <float.h>
#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#if defined(__FMA__) || defined(__aarch64__)
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

INLINE uint32_t bits_of(float x) { return (union { float from; uint32_t to; }){x}.to; }
INLINE float float_of(uint32_t x) { return (union { uint32_t from; float to; }){x}.to; }
INLINE double double_of(int64_t x) { return (union { int64_t from; double to; }){x}.to; }
INLINE float to_bfloat16(float x) {
  const uint32_t bits = bits_of(x);
  return x != x ? NAN : float_of((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}
INLINE int64_t to_integer(double x) { return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN; }

/* An index outside its axis is reported after the loop, and touches nothing outside the tensor. */
#define checked(index, size) ((uint64_t)(index) < (uint64_t)(size) ? (index) : (fault = 1, 0))
#define wrapped(index, size) checked((index) < 0 ? (index) + (size) : (index), size)

/* x = n ln 2 + r. Gives e^r - 1. Adding 1.5 * 2^23 leaves the nearest whole number in the low bits. */
INLINE float reduced_expm1(float x, int32_t *n) {
  const float shifted = FMA(x, 1.44269504f, 0x1.8p23f), whole = shifted - 0x1.8p23f;
  const float r = FMA(whole, -1.42860677e-6f, FMA(whole, -0.693145752f, x));
  const float high = FMA(FMA(FMA(r, 1.f / 5040, 1.f / 720), r, 1.f / 120), r, 1.f / 24);
  *n = (int32_t)(bits_of(shifted) - bits_of(0x1.8p23f));
  return FMA(r * r, FMA(FMA(high, r, 1.f / 6), r, 0.5f), r);
}
INLINE float power_of_two(int32_t n) { return float_of(((uint32_t)n + 127) << 23); }

INLINE float exp_float(float x) {
  int32_t n;
  const float above = -104 > x ? -104 : x, rest = reduced_expm1(89 < above ? 89 : above, &n);
  return (1 + rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* In halves, to reach 0 and infinity. */
}
INLINE float moderate_expm1(float x) {
  int32_t n;
  const float rest = reduced_expm1(x, &n), scale = power_of_two(n);
  return FMA(scale, rest, scale - 1);
}
INLINE float expm1_float(float x) {
  const float near = moderate_expm1(x), far = exp_float(x) - 1;
  return fabsf(x) < 20 ? near : far;
}
INLINE float tanh_float(float x) {
  const float size = fabsf(x), grown = moderate_expm1(2 * (10 < size ? 10 : size));
  return copysignf(grown / (grown + 2), x);
}

/* x = m 2^e with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE float log_float(float x) {
  const uint32_t bits = bits_of(x * (x < FLT_MIN ? 0x1p24f : 1)) - bits_of(0.70710678f);
  const float m = float_of((bits & 0x7fffff) + bits_of(0.70710678f)), s = (m - 1) / (m + 1), z = s * s;
  const float e = (float)((int32_t)bits >> 23) - (x < FLT_MIN ? 24.f : 0.f);
  const float series = FMA(FMA(FMA(FMA(z, 2.f / 9, 2.f / 7), z, 2.f / 5), z, 2.f / 3), z, 2);
  const float usual = FMA(e, 0.693147181f, s * series), special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
  return (x > 0) & (x < INFINITY) ? usual : special;
}
INLINE float log1p_float(float x) { /* The quotient takes out the rounding of 1 + x. */
  const float sum = 1 + x, usual = log_float(sum) * (x / (sum - 1));
  return (sum == 1) | (sum == INFINITY) ? x : usual;
}

/* Taylor's series near 0, and beyond it formula 7.1.26 of Abramowitz and Stegun. */
INLINE float erf_float(float x) {
  const float z = x * x, t = 1 / FMA(0.3275911f, fabsf(x), 1);
  const float series = FMA(FMA(FMA(FMA(FMA(z, -1.f / 1320, 1.f / 216), z, -1.f / 42), z, 0.1f), z, -1.f / 3), z, 1);
  const float tail = FMA(FMA(FMA(FMA(t, 1.061405429f, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f);
  const float near = 1.12837917f * x * series, far = copysignf(1 - t * tail * exp_float(-z), x);
  return z < 0.25f ? near : far;
}

#define BY_TYPE(x, single, other) _Generic((x), float: single, default: other)
#define Exp(x) BY_TYPE(x, exp_float, exp)(x)
#define Expm1(x) BY_TYPE(x, expm1_float, expm1)(x)
#define Tanh(x) BY_TYPE(x, tanh_float, tanh)(x)
#define Log(x) BY_TYPE(x, log_float, log)(x)
#define Log1p(x) BY_TYPE(x, log1p_float, log1p)(x)
#define Erf(x) BY_TYPE(x, erf_float, erf)(x)
#define Sqrt(x) BY_TYPE(x, sqrtf, sqrt)(x)
#define Sin(x) BY_TYPE(x, sinf, sin)(x)
#define Cos(x) BY_TYPE(x, cosf, cos)(x)
#define Floor(x) BY_TYPE(x, floorf, floor)(x)
#define Ceil(x) BY_TYPE(x, ceilf, ceil)(x)
#define Round(x) BY_TYPE(x, rintf, rint)(x)
#define Pow(x, y) BY_TYPE(x, powf, pow)(x, y)
#define Sigmoid(x) (1 / (1 + Exp(-(x))))
INLINE int64_t abs_integer(int64_t x) { return x < 0 ? -x : x; }
#define Abs(x) _Generic((x), float: fabsf, double: fabs, default: abs_integer)(x)

/* Unlike fmax and fmin, these pass on a NaN, as torch does. */
#define EXTREMES(type)                                                                \
  INLINE type max_##type(type a, type b) { return (a > b) | (a != a) ? a : b; }       \
  INLINE type min_##type(type a, type b) { return (a < b) | (a != a) ? a : b; }
EXTREMES(float)
EXTREMES(double)
EXTREMES(int64_t)
#define Max(a, b) _Generic((a) + (b), float: max_float, double: max_double, default: max_int64_t)(a, b)
#define Min(a, b) _Generic((a) + (b), float: min_float, double: min_double, default: min_int64_t)(a, b)
