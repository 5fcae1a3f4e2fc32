// Threads. The OpenMP runtime is the one that torch has loaded, so its pool is shared.
#pragma once

#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace lorapass {

struct Worker {
  int64_t index;
  int64_t count;
};

// `run_team` calls `work`, which must not throw, once on each of at most `threads` threads.
#ifdef _OPENMP
constexpr bool kIsThreaded = true;

template <class Work>
void run_team(int64_t threads, Work work) {
#pragma omp parallel num_threads(static_cast<int>(threads))
  work(Worker{omp_get_thread_num(), omp_get_num_threads()});
}

inline void wait_for_team() {
#pragma omp barrier
}
#else
constexpr bool kIsThreaded = false;

template <class Work>
void run_team(int64_t, Work work) {
  work(Worker{0, 1});
}

inline void wait_for_team() {}
#endif

}  // namespace lorapass
