// Finds memory that two streams use with no event between them, at least one of them to write.
// It goes by address, so it also sees a block that the allocator has handed out too early.
#pragma once
#include <ATen/core/Tensor.h>

#include <cstdio>
#include <map>
#include <mutex>
#include <tuple>

#include "device.h"

// CUDAStream::stream(). Its header would need the whole CUDA toolkit.
void* handle_of(const c10::Stream*) asm("_ZNK3c104cuda10CUDAStream6streamEv");

struct Use {
  at::Tensor tensor;
  bool writes;
};

class RaceFinder {
 public:
  void note(const std::string& op, c10::Device device, const std::vector<Use>& uses) {
    std::lock_guard<std::mutex> guard(lock_);
    c10::Stream stream = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(device);
    int number;
    const softgpu_clock* clock = softgpu_enqueue(handle_of(&stream), &number);
    for (const auto& [tensor, writes] : uses) {
      if (!tensor.numel() || !(tensor.is_cuda() || (op == "aten::copy_" && tensor.is_pinned())))
        continue;
      auto [start, end] = extent(tensor);
      for (const auto& [other, spans] : history_)
        if (other != number) check(op, {start, end, writes}, spans, clock->of[other]);
      history_[number][{start, end, writes}] = {clock->of[number], op};
    }
  }

  void forget() {
    std::lock_guard<std::mutex> guard(lock_);
    history_.clear();
  }

 private:
  using Span = std::tuple<const char*, const char*, bool>;          // start, end, writes
  using Spans = std::map<Span, std::pair<int64_t, std::string>>;    // when, and by which op

  static std::pair<const char*, const char*> extent(const at::Tensor& tensor) {
    int64_t elements = 1;
    for (int64_t d = 0; d < tensor.dim(); d++) elements += (tensor.size(d) - 1) * tensor.stride(d);
    auto start = static_cast<const char*>(tensor.const_data_ptr());
    return {start, start + elements * tensor.element_size()};
  }

  static void check(const std::string& op, Span span, const Spans& earlier, int64_t finished) {
    auto [start, end, writes] = span;
    for (const auto& [other, use] : earlier) {
      auto [other_start, other_end, other_writes] = other;
      if (other_start >= end) break;
      if (other_end > start && (writes || other_writes) && use.first > finished) {
        if (softgpu.races++ < 5)
          std::fprintf(stderr, "softgpu: %s races with %s\n", op.c_str(), use.second.c_str());
      }
    }
  }

  std::mutex lock_;
  std::map<int, Spans> history_;  // by stream
};
