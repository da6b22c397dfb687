// The checks of a product's arguments. Each throws std::invalid_argument.
#pragma once

#include "tilewave/gemm.h"

namespace tilewave {

// Whether an addressable view's rows are contiguous. If not, its columns are.
bool is_stored_by_rows(const MatrixView& view);

// For a 16-bit view.
bool has_addressable_rows(const MatrixView& view);

inline bool is_in_bands(const GemmOptions& options) {
  return !options.runs.empty() || options.signals.bands != 0;
}

// For a product in bands: all but the rows of `a` and `out`, which may be any number from 0.
void check_banded_operands(const Product& product);

void check_gemm(const Product& product, const GemmOptions& options);

}  // namespace tilewave
