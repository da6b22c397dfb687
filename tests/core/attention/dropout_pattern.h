// Which weights dropout keeps, one at a time: the host's account of attention/common/dropout.cuh.
#pragma once

#include <cstdint>

#include "attention/common/philox.h"
#include "attention/problem.h"

namespace tilewave::test {

inline bool dropout_keeps(const Problem& problem, const Sequence& sequence, const Score& score) {
  using attention::philox;
  const auto word = [](auto value) { return static_cast<std::uint32_t>(value); };
  const auto stream =
      philox({{word(kDropoutOffset / 4), word((kDropoutOffset / 4) >> 32), 0, 0}}, kDropoutSeed);

  // Squares of 16 x 16 start with the sequence. In each, a lane has two neighbouring keys of one
  // query in each 8 x 8 quarter.
  const int query = score.query - sequence.q_begin;
  const int key = score.key - sequence.kv_begin;
  const int lane = (query % 8 * 4) + (key % 8 / 2);
  const int quarter = (query % 16 / 8) + (key % 16 / 8 * 2);

  // Each entry of packed lengths moves the queries after it on by one strip.
  const int entries = problem.packed ? static_cast<int>(problem.packed->q.size()) : 0;
  const int first_strip = problem.packed ? (sequence.q_begin / 16) + sequence.index + 1 : 0;
  const int flat_head = (score.batch * problem.heads) + score.head;
  const int strip =
      (flat_head * (ceil_div(problem.q_len, 16) + entries)) + first_strip + (query / 16);
  const int along = (2 * sequence.kv_begin) + (key / 16 * 32) + lane;
  const auto random = philox({{word(along), word(strip), stream.words[0], stream.words[1]}}, 0);
  const std::uint32_t flags =
      attention::keep_flags(random.words[quarter], attention::keep_addend(problem.dropout));
  return (flags & (key % 2 == 0 ? 0x8000U : 0x8000'0000U)) != 0;
}

}  // namespace tilewave::test
