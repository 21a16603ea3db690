// What every program's kernels share. It includes no header, so that NVRTC needs no files.

typedef long long i64;
typedef unsigned long long u64;

// The bits of the fault flag.
enum { BAD_INDEX = 1, DIVIDED_BY_ZERO = 2 };

// The tests' emulator has its own versions of these two.
#ifdef __CUDACC_RTC__
__device__ inline char* shared_memory() {
  extern __shared__ __align__(8) char memory[];
  return memory;
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.L2 [%0];" : : "l"(address)); }
#endif

// After a fault the kernel goes on with a harmless value, and the caller discards the results.
__device__ inline i64 checked(i64 index, i64 end, int* fault) {
  if ((u64)index < (u64)end) return index;
  atomicOr(fault, BAD_INDEX);
  return 0;
}

__device__ inline i64 divide(i64 a, i64 b, int* fault) {
  if (b == 0) atomicOr(fault, DIVIDED_BY_ZERO);
  return b == 0 || b == -1 ? (i64)(0 - (u64)a) : a / b;
}

__device__ inline i64 modulo(i64 a, i64 b, int* fault) {
  if (b == 0) atomicOr(fault, DIVIDED_BY_ZERO);
  return b == 0 || b == -1 ? 0 : a % b;
}

// As torch defines it: a negative exponent gives 0, unless the base is 1 or -1.
__device__ inline i64 power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent > 0; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return (i64)result;
}

__device__ inline float round_bfloat(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? x : __uint_as_float((bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
}

// Adding 2^13 times the value's power of two pushes out the 13 bits that a half lacks. Its least exponent is -14.
__device__ inline float round_half(float x) {
  float size = fabsf(x);
  if (size >= 65520.0f) return x * __uint_as_float(0x7f800000u);
  float shifter = 8192.0f * (size < 0x1p-14f ? 0x1p-14f : __uint_as_float(__float_as_uint(size) & 0x7f800000u));
  return copysignf(size + shifter - shifter, x);
}

// The asymptotic series, reached by the recurrence, and by reflection for negative x.
__device__ inline double digamma(double x) {
  const double pi = 3.14159265358979323846;
  double sum = 0;
  if (x < 0) {
    if (x == trunc(x)) return __longlong_as_double(0x7ff8000000000000ll);
    sum = -pi / tan(pi * (x - trunc(x)));
    x = 1 - x;
  }
  for (; x < 10; x += 1) sum -= 1 / x;
  double z = 1 / (x * x);
  double tail = 1 / 240. - z * (1 / 132. - z * (691 / 32760. - z / 12));
  return sum + log(x) - 0.5 / x - z * (1 / 12. - z * (1 / 120. - z * (1 / 252. - z * tail)));
}
