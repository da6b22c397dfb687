#include "meter/device_values.h"

#include <c10/core/Event.h>

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <mutex>
#include <optional>
#include <utility>

#include "common/state_lock.h"
#include "meter/streams.h"
#include "meter/unobserved.h"

namespace tilewave::binding::meter {

struct DeviceValues::HostCopies {
  std::vector<at::Tensor> tensors;
  std::optional<c10::Event> arrival;
};

namespace {

using SharedCopies = std::shared_ptr<const DeviceValues::HostCopies>;

// Never destroyed, since a thread may end after the static objects have.
std::vector<std::shared_ptr<GraphLog>>& open_logs() {
  static auto* const logs = new std::vector<std::shared_ptr<GraphLog>>;
  return *logs;
}

// With several captures at once, nothing tells which of them a stream belongs to.
std::shared_ptr<GraphLog> log_for(c10::Device device) {
  const std::scoped_lock lock(state_mutex);
  const auto& logs = open_logs();
  return logs.size() == 1 && logs[0]->buffer.device() == device ? logs[0] : nullptr;
}

// When pinned memory is freed, PyTorch records an event on the stream that filled it, which would
// ruin a capture of that stream. So this holds every copy, and frees them while nothing captures.
void hold(const SharedCopies& copies) {
  static auto* const held = new std::vector<SharedCopies>;
  static std::size_t most = 64;
  std::vector<SharedCopies> unused;
  const std::scoped_lock lock(state_mutex);
  held->push_back(copies);
  if (held->size() < most || !open_logs().empty()) return;
  const auto rest = std::ranges::partition(*held, [](auto& one) { return one.use_count() > 1; });
  std::ranges::move(rest, std::back_inserter(unused));
  held->erase(rest.begin(), rest.end());
  most = 64 + (2 * held->size());
}

SharedCopies copy_to_host(const std::vector<at::Tensor>& tensors) {
  auto copies = std::make_shared<DeviceValues::HostCopies>();
  std::optional<c10::Device> gpu;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!tensor.defined()) {
      copies->tensors.emplace_back();
    } else if (index > 0 && tensor.is_same(tensors[index - 1])) {
      copies->tensors.push_back(copies->tensors.back());
    } else {
      if (tensor.is_cuda()) gpu = tensor.device();
      copies->tensors.push_back(tensor.to(c10::kCPU, tensor.scalar_type(), /*non_blocking=*/true,
                                          /*copy=*/true, c10::MemoryFormat::Contiguous));
    }
  }
  if (gpu) {
    copies->arrival.emplace(c10::kCUDA).record(current_stream(*gpu));
    hold(copies);
  }
  return copies;
}

template <typename Element>
std::vector<std::int64_t> elements_of(const at::Tensor& tensor) {
  const Element* first = tensor.const_data_ptr<Element>();
  return {first, first + tensor.numel()};
}

}  // namespace

void open_log(std::shared_ptr<GraphLog> log) {
  const std::scoped_lock lock(state_mutex);
  open_logs().push_back(std::move(log));
}

void close_log(const GraphLog* log) {
  const std::scoped_lock lock(state_mutex);
  std::erase_if(open_logs(), [&](const auto& each) { return each.get() == log; });
}

bool DeviceValues::can_read(c10::Device device) {
  return device.is_cpu() || (device.is_cuda() && (!is_capturing(device) || log_for(device)));
}

DeviceValues DeviceValues::of(const std::vector<at::Tensor>& tensors) {
  std::optional<c10::Device> gpu;
  std::vector<std::int64_t> starts{0};
  for (const at::Tensor& tensor : tensors) {
    starts.push_back(starts.back() + (tensor.defined() ? tensor.numel() : 0));
    if (!tensor.defined()) continue;
    const at::ScalarType dtype = tensor.scalar_type();
    const bool has_integers = dtype == at::kBool || dtype == at::kInt || dtype == at::kLong;
    if (!has_integers || !(tensor.is_cpu() || tensor.is_cuda())) return {};
    if (tensor.is_cuda()) gpu = tensor.device();
  }
  const Unobserved unobserved;
  DeviceValues values;
  if (!gpu || !is_capturing(*gpu)) {
    values.copies_ = copy_to_host(tensors);
    return values;
  }

  const std::shared_ptr<GraphLog> log = log_for(*gpu);
  const auto is_on_host = [](const at::Tensor& t) { return t.defined() && t.is_cpu(); };
  if (!log || std::ranges::any_of(tensors, is_on_host)) return {};
  {
    const std::scoped_lock lock(state_mutex);
    if (starts.back() > log->buffer.numel() - log->used) return {};
    for (std::int64_t& start : starts) start += log->used;
    log->used = starts.back();
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (!tensors[index].defined()) continue;
    log->buffer.slice(0, starts[index], starts[index + 1]).copy_(tensors[index].flatten());
  }
  values.log_ = log;
  values.log_starts_ = std::move(starts);
  return values;
}

DeviceValues DeviceValues::first() const {
  DeviceValues own = *this;
  own.rest_.reset();
  return own;
}

DeviceValues DeviceValues::followed_by(const DeviceValues& other) const {
  if (!*this || !other) return {};
  DeviceValues both = *this;
  both.rest_ = std::make_shared<DeviceValues>(rest_ ? rest_->followed_by(other) : other);
  return both;
}

DeviceValues DeviceValues::after_replay(LogCopies& fetched) const {
  if (rest_) return first().after_replay(fetched).followed_by(rest_->after_replay(fetched));
  if (!log_) return *this;
  SharedCopies& copies = fetched[log_.get()];
  if (!copies) {
    const Unobserved unobserved;
    copies = copy_to_host({log_->buffer.slice(0, 0, log_->used)});
  }
  DeviceValues values;
  values.copies_ = copies;
  values.log_starts_ = log_starts_;
  return values;
}

bool DeviceValues::have_arrived() const {
  return (!copies_->arrival || copies_->arrival->query()) && (!rest_ || rest_->have_arrived());
}

Integers DeviceValues::read() const {
  if (rest_) {
    Integers values = first().read();
    std::ranges::move(rest_->read(), std::back_inserter(values));
    return values;
  }
  if (copies_->arrival) copies_->arrival->synchronize();
  Integers values;
  if (!log_starts_.empty()) {
    const auto* log = copies_->tensors[0].const_data_ptr<std::int64_t>();
    for (std::size_t index = 0; index + 1 < log_starts_.size(); ++index) {
      values.emplace_back(log + log_starts_[index], log + log_starts_[index + 1]);
    }
    return values;
  }
  for (const at::Tensor& copy : copies_->tensors) {
    if (!copy.defined()) {
      values.emplace_back();
    } else if (copy.scalar_type() == at::kBool) {
      values.push_back(elements_of<bool>(copy));
    } else if (copy.scalar_type() == at::kInt) {
      values.push_back(elements_of<std::int32_t>(copy));
    } else {
      values.push_back(elements_of<std::int64_t>(copy));
    }
  }
  return values;
}

}  // namespace tilewave::binding::meter
