// Just enough of CUDA and of CuPy's arrays to run a translated kernel on the CPU.
// Every index is checked. Threads that share memory take turns at random, and wait at barriers.
#include <ucontext.h>

#include <cmath>
#include <cstddef>
#include <stdexcept>
#include <tuple>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define CUDART_NAN NAN
#define CUDART_INF INFINITY
#define CUDART_INF_F INFINITY
namespace STD = std;
using std::abs, std::floor, std::isnan, std::ptrdiff_t, std::rint, std::sqrt;

struct Dim3 { unsigned x; };
static Dim3 threadIdx, blockIdx, blockDim;

enum Status { RUNNING, AT_BARRIER, DONE };
static struct { ucontext_t context; Status status; char stack[1 << 15]; } fibers[1024];
static ucontext_t scheduler;
static bool interleaved, failed;
static void (*thread_body)();
static unsigned long long random_state = 1;

static unsigned random_number() {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return random_state >> 33;
}
static void give_way(Status status) {
  fibers[threadIdx.x].status = status;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}
static void __syncthreads() { give_way(AT_BARRIER); }
static void run_thread() {
  try { thread_body(); } catch (std::exception&) { failed = true; }
  if (interleaved) give_way(DONE);
}
static void run_interleaved_block(unsigned threads) {
  for (unsigned thread = 0; thread < threads; thread++) {
    getcontext(&fibers[thread].context);
    fibers[thread].context.uc_stack.ss_sp = fibers[thread].stack;
    fibers[thread].context.uc_stack.ss_size = sizeof fibers[thread].stack;
    makecontext(&fibers[thread].context, run_thread, 0);
    fibers[thread].status = RUNNING;
  }
  for (unsigned done = 0; done < threads;) {
    unsigned first = random_number(), counts[3] = {};
    for (unsigned turn = 0; turn < threads; turn++) {
      threadIdx.x = (first + turn) % threads;
      auto& fiber = fibers[threadIdx.x];
      if (fiber.status == RUNNING) swapcontext(&scheduler, &fiber.context);
      counts[fiber.status]++;
    }
    for (unsigned thread = 0; thread < threads && !counts[RUNNING]; thread++)
      if (fibers[thread].status == AT_BARRIER) fibers[thread].status = RUNNING;
    done = counts[DONE];
  }
}
static int launch(unsigned blocks, unsigned threads, bool share_memory, void (*body)()) {
  blockDim.x = threads, interleaved = share_memory, thread_body = body, failed = false;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    if (interleaved) run_interleaved_block(threads);
    else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) run_thread();
  }
  return failed;
}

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
    if (interleaved && random_number() % 512 == 0) give_way(RUNNING);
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
