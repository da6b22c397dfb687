#include "override/lse_room.h"

#include <c10/util/accumulate.h>

#include "override/torch_cuda.h"

namespace tilewave::binding {
namespace {

// In words of 8 bytes. The odd one keeps a stack of three plain tensors from having this size.
struct Room {
  std::int64_t first, end;

  Room(std::int64_t floats, const Call& call)
      : first((floats / 2) + 1), end(first + c10::multiply_integers(call.q.sizes().slice(0, 3))) {}
};

}  // namespace

at::Tensor empty_lse_with_room(c10::IntArrayRef sizes, const Call& call) {
  const std::int64_t floats = c10::multiply_integers(sizes);
  const at::Tensor lse = empty_unfilled({has_lse_parts(call) ? 2 * Room(floats, call).end : floats},
                                        {1}, call.q.options().dtype(at::kFloat));
  return lse.resize_(sizes);
}

std::uint64_t* room_behind(const at::Tensor& lse, const Call& call) {
  const Room room(lse.numel(), call);
  const bool has_room = has_lse_parts(call) && lse.numel() > 0 && lse.device() == call.q.device() &&
                        lse.storage_offset() == 0 &&
                        lse.storage().nbytes() == room.end * sizeof(std::uint64_t);
  if (!has_room) return nullptr;
  return static_cast<std::uint64_t*>(const_cast<void*>(lse.const_data_ptr())) + room.first;
}

}  // namespace tilewave::binding
