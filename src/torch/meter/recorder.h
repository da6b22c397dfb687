// The open tallies that calls are added to, on whichever thread they run.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>

#include "meter/entry.h"
#include "meter/tally.h"

namespace tilewave::binding::meter {

class Recorder final : public torch::CustomClassHolder {
 public:
  // One with a `log`, the buffer of a GraphLog, takes the calls on streams that are capturing a
  // CUDA graph, which do no work yet. The other recorders take the rest.
  Recorder(bool names_modules, const std::optional<at::Tensor>& log);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() override { close(); }

  void close();

  // Whether the graph writes to the log.
  bool uses_log() const { return log_ && log_->used > 0; }

  // Hands over what was recorded, and starts from nothing.
  c10::intrusive_ptr<Tally> cut();

  // Adds a call that has returned.
  static void record(const Entry& entry);

  // Adds the work of a captured graph.
  static void replay(const Tally& graph);

  // Whether any open recorder wants to know modules.
  static bool names_are_wanted();

 private:
  bool names_modules_;
  std::shared_ptr<GraphLog> log_;
  c10::intrusive_ptr<Tally> tally_ = c10::make_intrusive<Tally>();
};

}  // namespace tilewave::binding::meter
