// Division of an index by a size that is a parameter. The host passes its reciprocal, which is 2^62 / divisor rounded up.
#pragma once

// The reciprocal times the divisor exceeds 2^62 by less than the divisor. With both operands below 2^31, that error
// cannot reach the quotient. This takes three instructions, where a division takes about twenty.
template <class Index> DEVICE Index quotient(Index dividend, Index divisor, int64 reciprocal) {
  if constexpr (sizeof(Index) == 8) {
    return dividend / divisor;
  } else {
    const uint64 low = uint64(unsigned(reciprocal)) * unsigned(dividend);
    const uint64 high = uint64(unsigned(reciprocal >> 32)) * unsigned(dividend);
    return Index((high + (low >> 32)) >> 30);
  }
}

template <class Index> DEVICE Index modulo(Index dividend, Index divisor, int64 reciprocal) {
  return dividend - quotient<Index>(dividend, divisor, reciprocal) * divisor;
}
