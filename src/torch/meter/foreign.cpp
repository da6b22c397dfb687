#include "meter/foreign.h"

#include <mutex>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "common/state_lock.h"
#include "meter/attribution.h"
#include "meter/counter.h"
#include "meter/formulas/formulas.h"
#include "meter/named_masks.h"
#include "meter/pairs.h"

namespace tilewave::binding::meter {
namespace {

std::string_view lasting(const std::string& name) {
  static auto* const names = new std::unordered_set<std::string>;
  const std::scoped_lock lock(state_mutex);
  return *names->insert(name).first;
}

}  // namespace

void record_foreign_call(const std::string& name, bool on_gpu) {
  if (is_to_be_recorded()) record_uncounted(lasting(name), on_gpu ? c10::kCUDA : c10::kCPU);
}

void record_foreign_products(const std::string& name, const at::Tensor& operand,
                             std::int64_t useful, std::int64_t executed) {
  if (!is_to_be_recorded()) return;
  Entry entry{.key = key_of(operand, at::Float32Op::MATMUL), .work = Work::dense(useful)};
  entry.key.op = lasting(name);
  entry.work.executed = executed;
  attribute_and_record(std::move(entry));
}

BlockMaskPairs::BlockMaskPairs(const std::vector<at::Tensor>& tensors, std::string text,
                               const at::Tensor& q, bool is_backward) {
  if (!is_backward) states_ = take_named_mask(q.device(), {}, text);
  if (!tensors.empty()) {
    states_.push_back(MaskState::of_contents(tensors, {}, std::move(text)));
  }
  count_ = find_count(states_);
}

bool BlockMaskPairs::is_wanted(const at::Tensor& q) const {
  return !count_ && DeviceValues::can_read(q.device());
}

void BlockMaskPairs::set(const at::Tensor& count) {
  count_ = DeviceValues::of({count});
  keep_count(states_, count_);
}

void BlockMaskPairs::record(const std::vector<at::Tensor>& inputs, bool is_backward, bool is_masked,
                            bool skips_hidden) const {
  const at::Tensor& q = inputs.at(0);
  const AttentionSizes sizes{.heads = q.size(0) * q.size(1),
                             .q_len = q.size(2),
                             .kv_len = inputs.at(1).size(2),
                             .head_dim = q.size(3),
                             .value_dim = inputs.at(2).size(3)};
  const PassWork pass_work = is_backward ? attention_backward_work : attention_forward_work;
  Entry entry{.key = key_of(q, at::Float32Op::MATMUL),
              .work = pass_work(sizes),
              .is_forward_op = !is_backward};
  entry.key.op = kAttention;
  if (is_masked) {
    const Work per_pair = work_per_pair(pass_work, sizes);
    if (skips_hidden) entry.executed_per_pair = per_pair.executed;
    depend_on_pairs(entry, per_pair.useful, [this] { return count_; });
  }
  attribute_and_record(std::move(entry));
}

}  // namespace tilewave::binding::meter
