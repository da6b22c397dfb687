// Tells gradients from recomputation in the backward of a Python function, such as a compiled graph
// or a head that works in chunks, where the two are mixed.
#pragma once

#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <unordered_map>

#include "meter/entry.h"

namespace tilewave::binding::meter {

class ForwardProducts {
 public:
  bool is_empty() const { return flops_ == 0; }
  void add(const Entry& product);

  // A node runs again if its graph is kept.
  void begin_backward();

  // The part of a backward product's work that is recomputation.
  Flops recomputed(const Entry& product);

 private:
  // The products that read one storage as a matrix of one shape and layout.
  struct Reads {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps its address from any other.
    std::int64_t rows;
    std::int64_t columns;
    bool by_rows;
    Flops flops = 0;
    Flops repeated = 0;

    bool is_of(const at::Tensor& matrix) const;
  };

  bool repeats_a_read(const Entry& product);

  std::unordered_multimap<const c10::StorageImpl*, Reads> reads_;
  Flops flops_ = 0;
  Flops gradients_ = 0;
};

}  // namespace tilewave::binding::meter
