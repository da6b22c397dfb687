// The views through which callers hand device memory to tilewave.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace tilewave {

enum class DType : std::uint8_t { kFloat16, kBFloat16, kFloat32, kBool };

// A strided 4-D array in device memory. It owns nothing.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::array<std::int64_t, 4> sizes{};
  std::array<std::int64_t, 4> strides{};  // In elements.
};

// A boolean mask as the kernels read it, in about two bits for each entry. A call that is given a
// mask makes its summary in the workspace. Making it once, with summarise_mask(), spares each pass
// that work, and the mask itself need not be kept for the backward pass.
struct MaskSummary {
  static constexpr std::int64_t kBlockSide = 64;
  static constexpr std::int64_t kWordsPerBlock = 257;

  std::uint32_t* data = nullptr;  // Device memory: kWordsPerBlock for each block.
  std::array<std::int64_t, 4> blocks{};
  // Set for the summary of a block-sparse mask, which has another size: see block_mask.h.
  std::optional<std::int64_t> slots = std::nullopt;

  // For a mask of these sizes.
  static constexpr std::array<std::int64_t, 4> blocks_of(const std::array<std::int64_t, 4>& sizes) {
    const auto along = [](std::int64_t size) { return (size + kBlockSide - 1) / kBlockSide; };
    return {sizes[0], sizes[1], along(sizes[2]), along(sizes[3])};
  }
};

// Scratch device memory for one call, aligned to 16 bytes. It may hold anything on entry, and
// nothing else may use it until the call's work on its stream is done.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

// Whether the kernels can read `view` where it lies: its last stride is 1, and its address and
// other strides are non-negative multiples of 16 bytes, in any order. The first two strides may be
// 0 (a broadcast); the third may not. Strides of size-1 dimensions, and empty views, always pass.
bool is_addressable(const TensorView& view);

}  // namespace tilewave
