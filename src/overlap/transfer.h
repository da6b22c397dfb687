// A collective between two dense matrices, which can be enqueued band by band.
#pragma once

#include <cstdint>
#include <vector>

#include "overlap/bands.h"
#include "overlap/nccl.h"

namespace tilewave::overlap {

class Transfer {
 public:
  // The last three are as in FusedProduct. Throws std::invalid_argument if anything does not fit.
  Transfer(Collective collective, const MatrixView& source, const MatrixView& target, int ranks,
           std::int64_t outer = 1, std::span<const std::int64_t> send_rows = {},
           std::span<const std::int64_t> receive_rows = {});

  // The rows that a plan cuts, or -1 if they differ by rank.
  std::int64_t length() const { return length_; }
  const Sharding& sharding() const { return sharding_; }
  std::span<const std::int64_t> send_rows() const { return send_rows_; }

  // An all-gather puts band [a, b) at row ranks x a of the target, as [ranks, b - a] rows.
  void enqueue(BandEnds ends, int band, const nccl::Connection& over, cudaStream_t stream) const;

  // For an all-to-all, or an all-gather that puts each row in its place: a message to every peer.
  void enqueue_messages(BandEnds ends, int band, const nccl::Connection& over,
                        cudaStream_t stream) const;

 private:
  // Rows for or from one peer.
  struct Message {
    bool is_sent;
    int peer;
    std::int64_t row;
    std::int64_t rows;
  };
  std::vector<Message> messages(BandEnds ends, int band) const;

  Collective collective_;
  MatrixView source_;
  MatrixView target_;
  Sharding sharding_;
  std::int64_t length_ = 0;
  std::vector<std::int64_t> send_rows_;
  std::vector<std::int64_t> receive_rows_;
};

}  // namespace tilewave::overlap
