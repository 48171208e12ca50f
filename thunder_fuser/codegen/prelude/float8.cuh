// Conversions between float and the 8-bit formats, with the same bits as torch's. e4m3 has no infinity, and a value
// that is too large for it becomes NaN. Both keep the sign of a NaN.
#pragma once

template <class T> constexpr int FRACTION_BITS = is_same<T, e4m3> ? 3 : 2;
template <class T> constexpr int EXPONENT_BIAS = is_same<T, e4m3> ? 7 : 15;

template <class T> DEVICE float unpack_float8(unsigned byte) {
  const unsigned magnitude = byte & 0x7f, shifted = magnitude << (23 - FRACTION_BITS<T>);
  // A product corrects the exponent's bias, and is right for subnormal values too.
  const float finite = float_from_bits(shifted) * float_from_bits((254 - EXPONENT_BIAS<T>) << 23);
  const bool is_special = magnitude >= (is_same<T, e4m3> ? 0x7f : 0x7c);
  return float_from_bits((is_special ? shifted | 0x7f800000 : bits_of(finite)) | (byte & 0x80) << 24);
}

// `rounded` is the byte for `x`, unless `x` is too large or NaN.
template <class T> DEVICE unsigned with_overflow(float x, unsigned rounded) {
  const bool fits = is_same<T, e4m3> ? fabsf(x) <= 464.0f : fabsf(x) < 61440.0f;
  return fits ? rounded : (is_same<T, e4m3> || x != x ? 0x7f : 0x7c) | (bits_of(x) >> 24 & 0x80);
}

// Rounds to the nearest byte, with ties to even, for a value in the format's range.
template <class T> DEVICE unsigned nearest_float8(float x) {
  constexpr int DROPPED = 23 - FRACTION_BITS<T>;
  const unsigned bits = bits_of(fabsf(x)), sign = bits_of(x) >> 24 & 0x80;
  if (bits < (128u - EXPONENT_BIAS<T>) << 23) {  // A subnormal value counts the format's smallest steps.
    return sign | unsigned(rintf(fabsf(x) * (1 << (EXPONENT_BIAS<T> - 1 + FRACTION_BITS<T>))));
  }
  const unsigned rebiased = bits - ((127u - EXPONENT_BIAS<T>) << 23);
  return sign | (rebiased + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
}

// Rounds two floats, and packs them as the low and the high byte.
template <class T> DEVICE unsigned pack_float8(float low, float high) {
#ifdef HAS_FLOAT8_INSTRUCTIONS
  const unsigned pair = is_same<T, e4m3> ? saturate_e4m3(low, high) : saturate_e5m2(low, high);
  return with_overflow<T>(low, pair & 0xff) | with_overflow<T>(high, pair >> 8) << 8;
#else
  return with_overflow<T>(low, nearest_float8<T>(low)) | with_overflow<T>(high, nearest_float8<T>(high)) << 8;
#endif
}

DEVICE float round_e4m3(float x) { return unpack_float8<e4m3>(pack_float8<e4m3>(x, 0.0f)); }
DEVICE float round_e5m2(float x) { return unpack_float8<e5m2>(pack_float8<e5m2>(x, 0.0f)); }
