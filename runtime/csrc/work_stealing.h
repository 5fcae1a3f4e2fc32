// Lets threads that are done take rows from those that are not. They read the owner's decoded block
// where it lies. Each row is still summed by one thread, so no result depends on who took it.
#pragma once

#include <atomic>

#include "product.h"

namespace lorapass {

// One thread's scratch memory, and the rows that it is working through.
class alignas(64) WorkQueue {
 public:
  // `scratch` is that of the thread that calls it.
  using Work = void (*)(const void* context, const Region& rows, char* scratch);

  // Returns when `work` has covered `region`, in units of so many rows.
  void share(const Region& region, int64_t unit_rows, Work work, const void* context);
  // The owner will share nothing more.
  void close();
  // Works for the others until all `count` queues are closed.
  void help(WorkQueue* queues, int64_t count);

  char* scratch = nullptr;

 private:
  bool give_unit(char* helper_scratch);
  void work_on(int64_t unit, char* own_scratch) const;

  Region region_{};
  int64_t unit_rows_ = 0;
  Work work_ = nullptr;
  const void* context_ = nullptr;
  // The units that are left. The owner takes the first, in the low half, and helpers the last.
  std::atomic<int64_t> left_{0};
  std::atomic<int64_t> helped_{0};
  std::atomic<bool> is_closed_{false};
};

}  // namespace lorapass
