// What a kernel sees of CUDA, for a host compiler. It includes nothing, since a test compiles hundreds of kernels.

#define __device__
#define __global__
#define __launch_bounds__(...)

struct Index { unsigned x; };
struct Thread { Index thread, block, block_size, grid_size; char* shared; };

extern "C" {
const Thread* this_thread();
void __syncthreads();
void exchange(void* value, unsigned long bytes, int lane_mask);

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(exp) UNARY(expm1) UNARY(log)
UNARY(log1p) UNARY(tanh) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(atan) UNARY(erf) UNARY(erfc) UNARY(asin) UNARY(acos)
UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(lgamma)
BINARY(fmod) BINARY(pow) BINARY(copysign) BINARY(atan2)
double fma(double, double, double);
float fmaf(float, float, float);
}

#define threadIdx (this_thread()->thread)
#define blockIdx (this_thread()->block)
#define blockDim (this_thread()->block_size)
#define gridDim (this_thread()->grid_size)

inline char* shared_memory() { return this_thread()->shared; }
// A real one cannot fail. This one reads, so that the address sanitizer checks it too.
inline void prefetch(const void* address) { (void)*(const volatile char*)address; }
inline void atomicOr(int* target, int bits) { __atomic_fetch_or(target, bits, __ATOMIC_RELAXED); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

template <class T> T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  exchange(&value, sizeof value, lane_mask);
  return value;
}

// Calls a kernel as the driver does: each argument is read from its own address, by the parameter's type.
template <class... Parameter> void call(void (*kernel)(Parameter...), void** arguments) {
  // Braces evaluate from left to right, which a call's brackets need not.
  struct InOrder {
    InOrder(void (*kernel)(Parameter...), Parameter... values) { kernel(values...); }
  };
  InOrder{kernel, *(Parameter*)*arguments++...};
}
