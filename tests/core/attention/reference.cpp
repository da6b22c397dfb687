#include "attention/reference.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "attention/dropout_pattern.h"

namespace tilewave::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

void add_scaled(std::span<double> sum, double factor, std::span<const double> term) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

// A mask is added in float, as PyTorch does. That decides how much of a score the lowest float16
// leaves.
double masked(double scaled_score, const Array& mask, const Score& score) {
  if (mask.values.empty()) return scaled_score;
  return static_cast<float>(scaled_score + mask.values[mask.index_of(score)]);
}

double dropout_factor(const Problem& problem, const Sequence& sequence, const Score& score) {
  if (problem.dropout == 0) return 1;
  return dropout_keeps(problem, sequence, score) ? 1 / (1.0 - problem.dropout) : 0;
}

struct Term {
  int key;
  double logit;
  double slope;   // Of the logit, by q k.
  double factor;  // From dropout.
};

// One for each key that the query sees.
std::vector<Term> terms_of(const Problem& problem, const Inputs& inputs, const Sequence& sequence,
                           int batch, int head, int row) {
  const int kv_head = head / (problem.heads / problem.kv_heads);
  const double scale = 1 / std::sqrt(problem.head_dim);
  const double cap = problem.softcap;
  std::vector<Term> terms;
  for (int key = 0; key < problem.kv_len; ++key) {
    if (!problem.sees(sequence, row, key)) continue;
    const Score score{batch, head, row, key};
    const double scaled =
        scale * dot(inputs.q.row(batch, head, row), inputs.k.row(batch, kv_head, key));
    const double squashed = cap == 0 ? 0 : std::tanh(scaled / cap);
    terms.push_back({.key = key,
                     .logit = masked(cap == 0 ? scaled : cap * squashed, inputs.mask, score),
                     .slope = scale * (1 - (squashed * squashed)),
                     .factor = dropout_factor(problem, sequence, score)});
  }
  return terms;
}

void solve_row(const Problem& problem, const Inputs& inputs, int batch, int head, int row,
               Results& results) {
  double& lse = results.lse.row(batch, head, row)[0];
  lse = -kInfinity;
  const std::optional<Sequence> sequence = problem.sequence_of(row);
  if (!sequence) return;

  const std::vector<Term> terms = terms_of(problem, inputs, *sequence, batch, head, row);
  const double sink = problem.sinks ? inputs.sinks.values[head] : -kInfinity;
  double largest = sink;
  for (const Term& term : terms) largest = std::max(largest, term.logit);
  if (largest == -kInfinity) return;
  double sum = std::exp(sink - largest);
  for (const Term& term : terms) sum += std::exp(term.logit - largest);
  lse = largest + std::log(sum);
  const auto weight_of = [&](double logit) { return std::exp(logit - largest) / sum; };

  const int kv_head = head / (problem.heads / problem.kv_heads);
  const auto out = results.out.row(batch, head, row);
  for (const Term& term : terms) {
    add_scaled(out, term.factor * weight_of(term.logit), inputs.v.row(batch, kv_head, term.key));
  }

  const auto grad_out = inputs.grad_out.row(batch, head, row);
  const double grad_lse = problem.grad_lse ? inputs.grad_lse.row(batch, head, row)[0] : 0;
  const double delta = dot(grad_out, out) - grad_lse;
  if (problem.sinks) results.grad_sinks.values[head] -= weight_of(sink) * delta;
  for (const auto& [key, logit, slope, factor] : terms) {
    const double weight = weight_of(logit);
    const double grad_weight = factor * dot(grad_out, inputs.v.row(batch, kv_head, key));
    const double grad_logit = weight * (grad_weight - delta);
    add_scaled(results.grad_q.row(batch, head, row), slope * grad_logit,
               inputs.k.row(batch, kv_head, key));
    add_scaled(results.grad_k.row(batch, kv_head, key), slope * grad_logit,
               inputs.q.row(batch, head, row));
    add_scaled(results.grad_v.row(batch, kv_head, key), factor * weight, grad_out);
    if (problem.grad_mask) {
      results.grad_mask.values[results.grad_mask.index_of({batch, head, row, key})] += grad_logit;
    }
  }
}

}  // namespace

Results solve(const Problem& problem, const Inputs& inputs) {
  Results results{
      .out = Array(inputs.grad_out.sizes),
      .lse = Array(problem.sizes_along("bhq")),
      .grad_q = Array(inputs.q.sizes),
      .grad_k = Array(inputs.k.sizes),
      .grad_v = Array(inputs.v.sizes),
      .grad_mask = problem.grad_mask ? Array(problem.sizes_along(*problem.grad_mask)) : Array(),
      .grad_sinks = problem.wants_grad_sinks() ? Array(inputs.sinks.sizes) : Array()};
  if (problem.is_malformed()) {
    std::ranges::fill(results.out.values, NAN);
    std::ranges::fill(results.lse.values, NAN);
    return results;
  }
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int head = 0; head < problem.heads; ++head) {
      for (int row = 0; row < problem.q_len; ++row) {
        solve_row(problem, inputs, batch, head, row, results);
      }
    }
  }
  return results;
}

}  // namespace tilewave::test
