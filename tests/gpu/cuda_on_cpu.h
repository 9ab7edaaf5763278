// Just enough of CUDA and of CuPy's arrays to run a translated kernel on the processor.
// Every index is checked. A block has one thread if it synchronises, so races go unseen.
#include <cmath>
#include <cstddef>
#include <stdexcept>
#include <tuple>
#include <utility>

#define __global__
#define __device__
#define __shared__ static thread_local
#define CUDART_NAN NAN
#define CUDART_INF INFINITY
namespace STD = std;
using std::abs, std::floor, std::isnan, std::ptrdiff_t, std::sqrt;

struct Dim3 { unsigned x; };
static thread_local Dim3 threadIdx, blockIdx, blockDim;
inline void __syncthreads() {}
inline double atomicAdd(double* target, double value) { return (*target += value) - value; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
// For the operands that kernels use, which are never negative.
inline long long _floor_divide(long long a, long long b) {
  if (a < 0 || b <= 0) throw std::domain_error("floor division");
  return a / b;
}

template <class T, int N, bool Contiguous, bool Small> struct CArray {
  T* data;
  const long long* extent;

  const long long* shape() const { return extent; }

  long long size() const {
    long long count = 1;
    for (int axis = 0; axis < N; axis++) count *= extent[axis];
    return count;
  }
  auto get_shape() const { return shape_tuple(std::make_index_sequence<N>()); }
  template <std::size_t... Axis> auto shape_tuple(std::index_sequence<Axis...>) const {
    return std::make_tuple(ptrdiff_t(extent[Axis])...);
  }
  static long long checked(long long index, long long length) {
    if (index < 0 || index >= length) throw std::out_of_range("index");
    return index;
  }
  T& operator[](long long index) const { return data[checked(index, size())]; }
  template <class Pair> T& _indexing(Pair at) const {
    static_assert(N == 2);
    return data[checked(std::get<0>(at), extent[0]) * extent[1] + checked(std::get<1>(at), extent[1])];
  }
  CArray<T, N - 1, Contiguous, Small> _slicing(long long index) const {
    return {data + checked(index, extent[0]) * (size() / extent[0]), extent + 1};
  }
};
