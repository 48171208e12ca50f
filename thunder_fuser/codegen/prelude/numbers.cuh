// Scalar types, and arithmetic with eager PyTorch's rules. A narrower float exists only in memory: in a kernel it is a
// float that has been rounded.
#pragma once

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using int64 = long long;
using uint64 = unsigned long long;
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };
struct e4m3 { uint8 bits; };
struct e5m2 { uint8 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_float8 = is_same<T, e4m3> || is_same<T, e5m2>;

template <bool Condition, class A, class B> struct Choose { using type = A; };
template <class A, class B> struct Choose<false, A, B> { using type = B; };
// The type in which a kernel computes with elements of type T.
template <class T> using Computed = typename Choose<is_same<T, bf16> || is_same<T, f16> || is_float8<T>, float, T>::type;
template <class T> using Unsigned = typename Choose<sizeof(T) == 8, uint64, unsigned>::type;

DEVICE float infinity() { return float_from_bits(0x7f800000); }
DEVICE float not_a_number() { return float_from_bits(0x7fc00000); }

template <class T> DEVICE T highest() {
  if constexpr (is_float<T>) return infinity();
  else if constexpr (is_same<T, bool> || is_same<T, uint8>) return T(255);
  else return T((uint64(1) << (8 * sizeof(T) - 1)) - 1);
}
template <class T> DEVICE T lowest() {
  if constexpr (is_float<T>) return -infinity();
  else if constexpr (is_same<T, bool> || is_same<T, uint8>) return T(0);
  else return T(-highest<T>() - 1);
}

// With zero in the low half, the packed word is the rounded float itself.
DEVICE float round_bf16(float x) { return float_from_bits(pack_bf16(0.0f, x)); }
DEVICE float round_f16(float x) { return unpack_f16(pack_f16(x, 0.0f)); }

// For operands that are bfloat16 values. Float has over twice their digits, so rounding by way of it gives the same.
// Each constant fills both halves of its word, since ptxas would otherwise compute the halves apart.
DEVICE float add_bf16(float a, float b) { return float_from_bits(fma_bf16(bits_of(a), 0x3f803f80, bits_of(b))); }
DEVICE float sub_bf16(float a, float b) { return float_from_bits(fma_bf16(bits_of(b), 0xbf80bf80, bits_of(a))); }
DEVICE float mul_bf16(float a, float b) { return float_from_bits(fma_bf16(bits_of(a), bits_of(b), 0x80008000)); }

// ---- Integers wrap around, and dividing by zero gives zero.

template <class T> DEVICE T wrapping_add(T a, T b) { return T(Unsigned<T>(a) + Unsigned<T>(b)); }
template <class T> DEVICE T wrapping_sub(T a, T b) { return T(Unsigned<T>(a) - Unsigned<T>(b)); }
template <class T> DEVICE T wrapping_mul(T a, T b) { return T(Unsigned<T>(a) * Unsigned<T>(b)); }
template <class T> DEVICE T wrapping_neg(T a) { return wrapping_sub(T(0), a); }
template <class T> DEVICE bool is_negative(T a) { return int64(a) < 0; }
template <class T> DEVICE T wrapping_abs(T a) { return is_negative(a) ? wrapping_neg(a) : a; }
template <class T> DEVICE T truncating_div(T a, T b) {
  return b == 0 ? T(0) : int64(b) == -1 ? wrapping_neg(a) : T(a / b);
}
template <class T> DEVICE T truncating_mod(T a, T b) { return b == 0 || int64(b) == -1 ? T(0) : T(a % b); }
template <class T> DEVICE T invert(T a) { return T(~a); }
DEVICE bool invert(bool a) { return !a; }

template <class T> DEVICE T shift_left(T a, T by) {
  return uint64(by) >= 8 * sizeof(T) ? T(0) : T(Unsigned<T>(a) << by);
}
template <class T> DEVICE T shift_right(T a, T by) {
  return uint64(by) >= 8 * sizeof(T) ? T(is_negative(a) ? -1 : 0) : T(a >> by);
}

template <class T> DEVICE T integer_pow(T base, T power) {
  if (is_negative(power)) return int64(base) == -1 ? T(power % 2 ? -1 : 1) : T(base == 1);
  T result = 1;
  for (; power; power /= 2, base = wrapping_mul(base, base)) {
    if (power % 2) result = wrapping_mul(result, base);
  }
  return result;
}

// ---- For integers and floats alike

template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T sign(T a) { return T(int(T(0) < a) - int(a < T(0))); }

template <class T> DEVICE bool sign_bit(T a) {
  if constexpr (is_float<T>) return bits_of(a) >> (8 * sizeof(T) - 1);
  else return is_negative(a);
}

// The remainder with the sign of the divisor.
template <class T> DEVICE T floor_mod(T a, T b) {
  T rest;
  if constexpr (is_same<T, float>) rest = fmodf(a, b);
  else if constexpr (is_same<T, double>) rest = fmod(a, b);
  else rest = truncating_mod(a, b);
  return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

// ---- Floats

DEVICE bool is_finite(float a) { return fabsf(a) < infinity(); }
DEVICE bool is_finite(double a) { return fabs(a) < infinity(); }

// As torch.lerp: it starts from the nearer end, so that weights of 0 and 1 give the ends exactly.
template <class T> DEVICE T interpolate(T from, T to, T weight) {
  return weight > T(-0.5) && weight < T(0.5) ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}

DEVICE float split_float(float a, int* power) { return frexpf(a, power); }
DEVICE double split_float(double a, int* power) { return frexp(a, power); }
template <class T> DEVICE T mantissa(T a) {
  int power;
  return split_float(a, &power);
}
template <class T> DEVICE int exponent(T a) {
  int power = 0;
  split_float(a, &power);
  return power;
}

// ---- Approximations for results that are rounded to 16 bits. The relative error of each is under 1e-5.

constexpr float LOG2_E = 1.44269504f;

// Squaring reaches the subnormal results in fewer instructions than the form of ex2 that does not flush them.
DEVICE float approx_exp(float x) {
  const float root = flushed_exp2(x * (LOG2_E / 2));
  return rounded_mul(root, root);
}

// 1 / (1 + exp(x)). The quarters keep the reciprocal out of the subnormal range, which it would flush.
DEVICE float approx_falling_logistic(float x) {
  return 0.25f * flushed_reciprocal(flushed_exp2(x * LOG2_E) * 0.25f + 0.25f);
}

DEVICE float approx_log1p(float x) {
  const float small = x * (1.0f + x * (-0.5f + x * (1.0f / 3 - x * 0.25f)));
  return fabsf(x) < 0.0625f ? small : flushed_log2(1.0f + x) * 0.693147181f;
}

// This is for a result that is not rounded at once. 1 + tanh(x) would magnify the error of `coarse_tanh` too far.
DEVICE float approx_tanh(float x) {
  const float large = 1.0f - 2.0f * flushed_reciprocal(flushed_exp2(x * (2 * LOG2_E)) + 1.0f);
  const float small = x * (1.0f - x * x * (1.0f / 3));
  return fabsf(x) < 0.0625f ? small : large;
}

// Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is 1.5e-7, and the Taylor series near zero.
DEVICE float approx_erf(float x) {
  const float t = flushed_reciprocal(1.0f + 0.3275911f * fabsf(x));
  const float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float large = copysignf(1.0f - series * t * flushed_exp2(x * x * -LOG2_E), x);
  const float small = x * (1.128379167f - x * x * 0.376126389f);
  return fabsf(x) < 0.08f ? small : large;
}

// ---- Indirect accesses

// A negative position is large as an unsigned number, so one comparison tests both ends.
template <class Index> DEVICE Index checked_index(int64 position, int64 extent, bool& failed) {
  const bool is_bad = uint64(position) >= uint64(extent);
  note_index(is_bad, failed);
  return is_bad ? 0 : Index(position);
}
template <class Index> DEVICE Index clamped_index(int64 position, int64 extent) {
  return Index(position < 0 ? 0 : position < extent ? position : extent);
}
