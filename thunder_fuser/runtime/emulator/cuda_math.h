// CUDA's math library: from libm where that agrees with it, else from cuda_math.cpp.
#pragma once

// The functions of cuda_math.cpp have prefixed symbols, since they are visible to the whole process.
#define EMULATOR_SYMBOL(name) __asm__("emulator_" #name)

#define LIBM1(name)                                        \
  extern "C" { double name(double); float name##f(float); } \
  inline float name(float x) { return name##f(x); }
#define LIBM2(name)                                                       \
  extern "C" { double name(double, double); float name##f(float, float); } \
  inline float name(float x, float y) { return name##f(x, y); }
#define OURS1(name)                                \
  double name(double) EMULATOR_SYMBOL(name);        \
  inline float name##f(float x) { return name(double(x)); } \
  inline float name(float x) { return name##f(x); }
#define OURS2(name)                                                            \
  double name(double, double) EMULATOR_SYMBOL(name);                            \
  inline float name##f(float x, float y) { return name(double(x), double(y)); } \
  inline float name(float x, float y) { return name##f(x, y); }

LIBM1(acos) LIBM1(acosh) LIBM1(asin) LIBM1(asinh) LIBM1(atan) LIBM1(atanh) LIBM1(cbrt) LIBM1(ceil) LIBM1(cos)
LIBM1(cosh) LIBM1(erf) LIBM1(erfc) LIBM1(exp) LIBM1(exp2) LIBM1(expm1) LIBM1(fabs) LIBM1(floor) LIBM1(lgamma)
LIBM1(log) LIBM1(log10) LIBM1(log1p) LIBM1(log2) LIBM1(logb) LIBM1(nearbyint) LIBM1(rint) LIBM1(round) LIBM1(sin)
LIBM1(sinh) LIBM1(sqrt) LIBM1(tan) LIBM1(tanh) LIBM1(tgamma) LIBM1(trunc)
LIBM2(atan2) LIBM2(copysign) LIBM2(fdim) LIBM2(fmod) LIBM2(hypot) LIBM2(nextafter) LIBM2(pow) LIBM2(remainder)
OURS1(cospi) OURS1(erfcinv) OURS1(erfinv) OURS1(normcdf) OURS1(normcdfinv) OURS1(rsqrt) OURS1(sinpi)
OURS2(fmax) OURS2(fmin)  // Given +0 and -0, those of libm may return either.

#undef LIBM1
#undef LIBM2
#undef OURS1
#undef OURS2

extern "C" {
double fma(double, double, double);
float fmaf(float, float, float);
double frexp(double, int*);
float frexpf(float, int*);
double ldexp(double, int);
float ldexpf(float, int);
double modf(double, double*);
float modff(float, float*);
}
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float frexp(float x, int* power) { return frexpf(x, power); }
inline float ldexp(float x, int power) { return ldexpf(x, power); }

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

template <class A, class B> auto min(A a, B b) { return a < b ? +a : +b; }
template <class A, class B> auto max(A a, B b) { return a < b ? +b : +a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
