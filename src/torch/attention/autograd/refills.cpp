#include "attention/autograd/refills.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include <array>
#include <cstdint>
#include <tuple>
#include <utility>

namespace tilewave::binding {
namespace {

constexpr std::array kWatched = {std::pair{&Call::mask, "the mask"},
                                 std::pair{&Call::q_starts, "cu_seqlens_q"},
                                 std::pair{&Call::kv_starts, "cu_seqlens_k"}};

// An empty tensor that shares the watched one's version counter, its version then, and its address.
using Watch = std::tuple<at::Tensor, std::int64_t, std::int64_t>;

bool has_address(const at::Tensor& tensor) {
  return tensor.defined() && !at::isTensorSubclassLike(tensor) && !tensor.is_inference();
}

std::int64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<std::intptr_t>(tensor.const_data_ptr());
}

}  // namespace

void watch_for_refills(torch::autograd::AutogradContext* context, const Call& call) {
  for (const auto& [member, name] : kWatched) {
    const at::Tensor& tensor = call.*member;
    if (!has_address(tensor) || !at::SavedTensorDefaultHooks::get_hooks()) continue;
    const at::Tensor witness(at::detail::empty_cpu({0}, at::kByte));
    witness.unsafeGetTensorImpl()->set_version_counter(
        tensor.unsafeGetTensorImpl()->version_counter());
    context->saved_data[name] = Watch{witness, tensor._version(), address_of(tensor)};
  }
}

void refuse_refills(torch::autograd::AutogradContext* context, const Call& unpacked) {
  for (const auto& [member, name] : kWatched) {
    const at::Tensor& tensor = unpacked.*member;
    if (!has_address(tensor)) continue;
    const auto found = context->saved_data.find(name);
    if (found == context->saved_data.end()) continue;
    const auto [witness, version, address] = found->second.to<Watch>();
    TORCH_CHECK(witness._version() == version || tensor._version() != witness._version() ||
                    address_of(tensor) != address,
                "attention: ", name,
                " has been modified by an inplace operation since the forward pass, and the "
                "saved-tensor hooks kept no copy of it");
  }
}

}  // namespace tilewave::binding
