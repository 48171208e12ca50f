// Special functions that CUDA's math library lacks. They are rare, so each works in double whatever its operands.
#pragma once

template <class T> DEVICE T digamma(T operand) {
  constexpr double PI = 3.14159265358979323846;
  double x = operand, sum = 0;
  if (x == 0) return sign_bit(x) ? infinity() : -infinity();
  if (x < 0) {
    if (x == floor(x)) return not_a_number();
    sum = -PI * cospi(x) / sinpi(x);
    x = 1 - x;
  }
  for (; x < 12; x += 1) sum -= 1 / x;
  // The asymptotic series, whose coefficients are B(2k) / 2k.
  const double z = 1 / (x * x);
  const double late = 1.0 / 240 - z * (1.0 / 132 - z * (691.0 / 32760 - z / 12));
  return T(sum + log(x) - 0.5 / x - z * (1.0 / 12 - z * (1.0 / 120 - z * (1.0 / 252 - z * late))));
}

// Hurwitz's: the sum of (q + n) ^ -s over n from 0. A few terms are added up, and Euler-Maclaurin gives the rest.
template <class T> DEVICE T zeta(T power, T start) {
  const double s = power;
  double q = start, sum = 0;
  if (s == 1) return infinity();
  if (s < 1) return not_a_number();
  if (q <= 0 && q == floor(q)) return infinity();
  if (q <= 0 && s != floor(s)) return not_a_number();
  for (int n = 0; n < 10 || q < 10; ++n, q += 1) {
    const double term = pow(q, -s);
    sum += term;
    if (n > 0 && fabs(term) < 1e-17 * fabs(sum)) return T(sum);
  }
  // B(2k) / (2k)!
  const double weights[] = {1.0 / 12, -1.0 / 720, 1.0 / 30240, -1.0 / 1209600, 1.0 / 47900160,
                            -691.0 / 1307674368000, 1.0 / 74724249600, -3617.0 / 10670622842880000};
  const double first = pow(q, -s);
  double derivative = first * s / q;
  sum += first * q / (s - 1) + first / 2;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    sum += weights[k] * derivative;
    derivative = derivative * (s + 2 * k + 1) / q * (s + 2 * k + 2) / q;
  }
  return T(sum);
}
