#include "overlap/transfer.h"

#include <cstddef>

#include "runtime/dtype.h"
#include "runtime/require.h"

namespace tilewave::overlap {
namespace {

void check_dense(const char* name, const MatrixView& view) {
  require(view.rows >= 0 && view.columns > 0 && (view.rows == 0 || view.data != nullptr) &&
              view.column_stride == 1 && (view.rows <= 1 || view.row_stride == view.columns),
          "overlap: the collective's ", name, " is ", view.rows, " x ", view.columns,
          " with strides ", view.row_stride, " and ", view.column_stride, " at address ", view.data,
          ", but must be dense");
}

std::vector<std::int64_t> shares(const char* name, std::span<const std::int64_t> given, int ranks,
                                 std::int64_t rows) {
  require(std::ssize(given) == ranks, "overlap: ", name, " has ", given.size(),
          " entries, but must have one for each of ", ranks, " ranks");
  std::int64_t sum = 0;
  for (const std::int64_t share : given) {
    require(share >= 0 && share <= rows, "overlap: ", name, " has an entry of ", share,
            ", but each must be from 0 to ", rows);
    sum += share;
  }
  require(sum == rows, "overlap: ", name, " adds up to ", sum, ", but there are ", rows, " rows");
  return {given.begin(), given.end()};
}

void* row_of(const MatrixView& view, std::int64_t row) {
  return static_cast<std::uint16_t*>(view.data) + (row * view.columns);
}

}  // namespace

Transfer::Transfer(Collective collective, const MatrixView& source, const MatrixView& target,
                   int ranks, std::int64_t outer, std::span<const std::int64_t> send_rows,
                   std::span<const std::int64_t> receive_rows)
    : collective_(collective), source_(source), target_(target), sharding_{ranks, 0} {
  check_dense("source", source);
  check_dense("target", target);
  require(source.dtype == target.dtype && element_bytes(source.dtype) == 2 &&
              source.columns == target.columns,
          "overlap: the collective's source has ", source.columns, " columns of ",
          dtype_name(source.dtype), " and its target ", target.columns, " of ",
          dtype_name(target.dtype), ", but both must have as many, of float16 or of bfloat16");

  const bool is_all_to_all = collective == Collective::kAllToAll;
  if (is_all_to_all && !(send_rows.empty() && receive_rows.empty())) {
    send_rows_ = shares("send_rows", send_rows, ranks, source.rows);
    receive_rows_ = shares("receive_rows", receive_rows, ranks, target.rows);
    length_ = -1;
    return;
  }

  const bool scatters = collective == Collective::kReduceScatter;
  const bool gathers = collective == Collective::kAllGather;
  const int parts = scatters || is_all_to_all ? ranks : 1;
  require(source.rows > 0 && source.rows % parts == 0, "overlap: there are ", source.rows,
          " rows, but must be a positive multiple of ", parts);
  length_ = source.rows / parts;
  const std::int64_t expected = scatters ? length_ : source.rows * (gathers ? ranks : 1);
  require(target.rows == expected, "overlap: the result has ", target.rows, " rows, but must have ",
          expected);
  require(outer > 0 && length_ % outer == 0 && outer <= kMaxRowRuns, "overlap: outer is ", outer,
          ", but must divide a rank's ", length_, " rows, and be at most ", kMaxRowRuns);
  sharding_.inner = length_ / outer;
  if (is_all_to_all) send_rows_ = receive_rows_ = std::vector(ranks, length_);
}

std::vector<Transfer::Message> Transfer::messages(BandEnds ends, int band) const {
  std::vector<Message> all;
  if (collective_ == Collective::kAllGather) {
    for (const Rows& piece : sharding_.pieces(band_of_share(ends, band, length_))) {
      for (int peer = 0; peer < sharding_.ranks; ++peer) {
        all.push_back({true, peer, piece.begin, piece.count()});
        all.push_back({false, peer, sharding_.whole_row(peer, piece.begin), piece.count()});
      }
    }
    return all;
  }
  for (const bool is_sent : {true, false}) {
    std::int64_t share_begin = 0;
    for (int peer = 0; peer < sharding_.ranks; ++peer) {
      const std::int64_t length = (is_sent ? send_rows_ : receive_rows_)[peer];
      const Rows part = band_of_share(ends, band, length);
      if (part.count() > 0) all.push_back({is_sent, peer, share_begin + part.begin, part.count()});
      share_begin += length;
    }
  }
  return all;
}

void Transfer::enqueue(BandEnds ends, int band, const nccl::Connection& over,
                       cudaStream_t stream) const {
  if (collective_ == Collective::kAllToAll) {
    enqueue_messages(ends, band, over, stream);
    return;
  }
  const nccl::Library& nccl = nccl::library();
  const int type = nccl::type_of(source_.dtype);
  const Rows rows = band_of_share(ends, band, length_);
  const auto count = static_cast<std::size_t>(rows.count() * source_.columns);
  const std::int64_t staged_row = rows.begin * sharding_.ranks;
  if (collective_ == Collective::kAllGather) {
    over.finish(nccl.all_gather(row_of(source_, rows.begin), row_of(target_, staged_row), count,
                                type, over.comm, stream),
                "ncclAllGather");
    return;
  }
  const bool scatters = collective_ == Collective::kReduceScatter;
  const auto reduce = scatters ? nccl.reduce_scatter : nccl.all_reduce;
  over.finish(reduce(row_of(source_, scatters ? staged_row : rows.begin),
                     row_of(target_, rows.begin), count, type, nccl::kSum, over.comm, stream),
              scatters ? "ncclReduceScatter" : "ncclAllReduce");
}

void Transfer::enqueue_messages(BandEnds ends, int band, const nccl::Connection& over,
                                cudaStream_t stream) const {
  const nccl::Library& nccl = nccl::library();
  const int type = nccl::type_of(source_.dtype);
  const std::vector<Message> all = messages(ends, band);
  nccl::check(nccl.group_start(), "ncclGroupStart");
  nccl::Status status = 0;
  for (const auto& [is_sent, peer, row, rows] : all) {
    const auto count = static_cast<std::size_t>(rows * source_.columns);
    status = is_sent ? nccl.send(row_of(source_, row), count, type, peer, over.comm, stream)
                     : nccl.receive(row_of(target_, row), count, type, peer, over.comm, stream);
    if (status != 0) break;
  }
  // The group must end even after an error, or it would swallow the thread's later calls.
  const nccl::Status ending = nccl.group_end();
  nccl::check(status, "ncclSend or ncclRecv");
  over.finish(ending, "ncclGroupEnd");
}

}  // namespace tilewave::overlap
