// The functions of CUDA's math library, and the conversions of PTX, that libm lacks.
#include <float.h>
#include <math.h>
#include <string.h>

namespace {

constexpr unsigned CANONICAL_NAN_16 = 0x7fff;
constexpr double SLOPE_AT_ZERO = M_2_SQRTPI;  // Of erf.

unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
float canonical_nan() { return __builtin_bit_cast(float, 0x7fffffffu); }
float flushed(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

unsigned round_to_bf16(float x) {
  const unsigned bits = bits_of(x);
  return isnan(x) ? CANONICAL_NAN_16 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned round_to_f16(float x) {
  if (isnan(x)) return CANONICAL_NAN_16;
  const unsigned sign = bits_of(x) >> 16 & 0x8000, magnitude = bits_of(x) & 0x7fffffff;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | unsigned(rintf(fabsf(x) * 0x1p24f));
  return sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

// For |y| <= 1/2, by Newton's method.
double central_erfinv(double y) {
  double x = y / SLOPE_AT_ZERO;
  for (int step = 0; step < 5; ++step) x -= (erf(x) - y) * exp(x * x) / SLOPE_AT_ZERO;
  return copysign(x, y);
}

// For 0 < y <= 1/2, by Newton's method on log(erfc(x)), which is concave. The long double keeps subnormal y exact.
double tail_erfcinv(double y) {
  long double x = sqrt(-log(y));
  for (int step = 0; step < 10; ++step) {
    const long double tail = erfcl(x), change = logl(tail / y) * tail / (SLOPE_AT_ZERO * expl(-x * x));
    x += change;
    if (fabsl(change) < 1e-10) break;
  }
  return x;
}

}  // namespace

extern "C" {

unsigned emulator_pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }
unsigned emulator_pack_f16(float low, float high) { return round_to_f16(low) | round_to_f16(high) << 16; }

float emulator_unpack_f16(unsigned short bits) {
  const int power = bits >> 10 & 31, fraction = bits & 1023;
  if (power == 31 && fraction) return canonical_nan();
  const float magnitude = power == 31 ? INFINITY : power ? ldexpf(1024 + fraction, power - 25) : fraction * 0x1p-24f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

double emulator_fmax(double a, double b) { return a == b ? (signbit(a) ? b : a) : a > b || isnan(b) ? a : b; }
double emulator_fmin(double a, double b) { return a == b ? (signbit(a) ? a : b) : a < b || isnan(b) ? a : b; }
float emulator_maximum(float a, float b) { return isnan(a) || isnan(b) ? canonical_nan() : emulator_fmax(a, b); }
float emulator_minimum(float a, float b) { return isnan(a) || isnan(b) ? canonical_nan() : emulator_fmin(a, b); }

float emulator_flushed_exp2(float x) { return flushed(exp2f(flushed(x))); }
float emulator_flushed_reciprocal(float x) { return flushed(1 / flushed(x)); }

double emulator_rsqrt(double x) { return 1 / sqrt(x); }

double emulator_sinpi(double x) {
  const double turn = remainder(x, 2);
  if (turn == rint(turn)) return copysign(0, x);
  return sin(M_PI * (fabs(turn) > 0.5 ? copysign(1, turn) - turn : turn));
}
double emulator_cospi(double x) {
  const double turn = fabs(remainder(x, 2));
  return turn < 0.25 ? cos(M_PI * turn) : sin(M_PI * (0.5 - turn));
}

double emulator_erfcinv(double y) {
  if (!(y >= 0 && y <= 2)) return NAN;
  if (y > 1.5) return -emulator_erfcinv(2 - y);
  return y == 0 ? INFINITY : y < 0.5 ? tail_erfcinv(y) : central_erfinv(1 - y);
}
double emulator_erfinv(double y) {
  return fabs(y) <= 0.5 ? central_erfinv(y) : copysign(emulator_erfcinv(1 - fabs(y)), y);
}
double emulator_normcdf(double x) { return erfcl(-x / sqrtl(2)) / 2; }
double emulator_normcdfinv(double p) { return 0 - M_SQRT2 * emulator_erfcinv(2 * p); }
}
