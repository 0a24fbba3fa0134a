// Drawing tokens. Unlike the portable form, a row pays only for what it asks: a greedy one is one pass over its logits.
#include <cmath>

#include "tensor.h"
#include "threads.h"

namespace oe {
namespace {

constexpr int64_t kRaceLanes = 256;
enum Column { kToken, kBestScore, kLogprob, kRanked };

struct Settings {
  float temperature, top_k, top_p, min_p, repetition, presence, frequency;
};
struct Counts {
  int32_t repeated, generated, logprobs;
};
struct Candidate {
  float score;
  int32_t id;
  bool operator<(const Candidate& other) const {
    return score > other.score || (score == other.score && id < other.id);
  }
};

constexpr int kBlock = 4 * kLanes;

// False if there is a NaN among them.
OE_INLINE bool block_is_at_most(const float* scores, float floor) {
  Ints at_most = load(scores) <= floor;
  OE_UNROLL for (int i = kLanes; i < kBlock; i += kLanes) at_most &= load(scores + i) <= floor;
  uint64_t words[kLanes / 2], all = ~uint64_t{0};
  store(words, at_most);
  OE_UNROLL for (const uint64_t word : words) all &= word;
  return all == ~uint64_t{0};
}

// The `count` best, in order, at the start of `found`, which has room for twice as many. False if a score is NaN.
bool select_best(const float* scores, int64_t size, int64_t count, Candidate* found) {
  float floor = -INFINITY;
  int64_t held = 0;
  for (int64_t first = 0; first < size; first += kBlock) {
    if (held >= count && first + kBlock <= size && block_is_at_most(scores + first, floor)) continue;
    for (int64_t i = first; i < std::min(size, first + kBlock); ++i) {
      if (scores[i] <= floor && held >= count) continue;
      if (std::isnan(scores[i])) return false;
      found[held++] = {scores[i], int32_t(i)};
      if (held < 2 * count) continue;
      std::nth_element(found, found + count - 1, found + held);
      floor = found[(held = count) - 1].score;
    }
  }
  std::sort(found, found + held);
  return true;
}

// One row's inputs, and its thread's memory.
struct Draw {
  int64_t vocabulary, most;
  const float* logits;
  Settings settings;
  Counts counts;
  const int32_t *history, *biased;
  const float* biases;
  int64_t bias_count;
  const float* noise;
  float* own_scores;
  int32_t* sorted;
  Candidate* found;

  const float* penalise() const {
    const bool is_biased = std::any_of(biases, biases + bias_count, [](float bias) { return bias != 0; });
    if (!counts.repeated && !counts.generated && !is_biased) return logits;
    std::copy_n(logits, vocabulary, own_scores);
    for (int64_t i = 0; i < counts.repeated; ++i) {
      const float logit = logits[history[i]];
      own_scores[history[i]] = logit < 0 ? logit * settings.repetition : logit / settings.repetition;
    }
    int32_t* const end = std::copy_n(history, counts.generated, sorted);
    std::sort(sorted, end);
    for (int32_t *run = sorted, *next; run < end; run = next) {
      next = std::upper_bound(run, end, *run);
      own_scores[*run] -= settings.presence + settings.frequency * (next - run);
    }
    for (int64_t i = 0; i < bias_count; ++i) own_scores[biased[i]] += biases[i];
    return own_scores;
  }

  float weight(int64_t rank) const { return std::exp((found[rank].score - found[0].score) / settings.temperature); }

  int64_t with_ties(int64_t count, int64_t limit) const {
    while (count < limit && found[count].score == found[count - 1].score) ++count;
    return count;
  }

  // How many of the best the filters keep.
  int64_t filter() const {
    int64_t kept = with_ties(settings.top_k >= 1 ? int64_t(std::min<float>(settings.top_k, most)) : 1, most);
    if (settings.top_p < 1) {
      double total = 0, before = 1;
      for (int64_t i = 0; i < kept; ++i) total += weight(i);
      int64_t nucleus = 1;
      while (nucleus < kept && before < settings.top_p * total) before += weight(nucleus++);
      kept = with_ties(nucleus, kept);
    }
    while (kept > 1 && weight(kept - 1) < settings.min_p) --kept;
    return kept;
  }

  int32_t race(int64_t kept) const {
    float lanes[kRaceLanes] = {}, best = -1;
    for (int64_t i = 0; i < kept; ++i) lanes[found[i].id % kRaceLanes] += weight(i);
    for (int64_t lane = 0; lane < kRaceLanes; ++lane) lanes[lane] *= noise[lane];
    const int64_t lane = std::max_element(lanes, lanes + kRaceLanes) - lanes;
    int32_t winner = found[0].id;
    for (int64_t i = 0; i < kept; ++i) {
      if (found[i].id % kRaceLanes != lane) continue;
      if (const float finish = weight(i) * noise[kRaceLanes + found[i].id / kRaceLanes]; finish > best) {
        best = finish, winner = found[i].id;
      }
    }
    return winner;
  }

  void report_logprobs(int32_t token, float* result) const {
    select_best(logits, vocabulary, std::max(counts.logprobs, 1), found);
    const float top = found[0].score;
    Vec sums{};
    double total = 0;
    int64_t i = 0;
    for (; i + kLanes <= vocabulary; i += kLanes) sums += exp2((load(logits + i) - top) * kLog2E);
    for (; i < vocabulary; ++i) total += std::exp(logits[i] - top);
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    const float normaliser = top + std::log(total);
    result[kLogprob] = logits[token] - normaliser;
    for (int64_t rank = 0; rank < counts.logprobs; ++rank) {
      result[kRanked + 2 * rank] = found[rank].id;
      result[kRanked + 2 * rank + 1] = found[rank].score - normaliser;
    }
  }

  void run(float* result) const {
    std::fill_n(result, kRanked + 2 * most, 0.f);
    const bool is_greedy = !(settings.temperature > 0);
    if (!select_best(penalise(), vocabulary, is_greedy ? 1 : most, found)) {
      result[kBestScore] = NAN;
      return;
    }
    const int32_t token = is_greedy || std::isinf(found[0].score) ? found[0].id : race(filter());
    result[kToken] = token;
    result[kBestScore] = found[0].score;
    if (counts.logprobs >= 0) report_logprobs(token, result);
  }
};

}  // namespace

OE_EXPORT AOTITorchError aoti_torch_cpu_draw_tokens(AtenTensorHandle logits_handle, AtenTensorHandle settings_handle,
                                                    AtenTensorHandle counts_handle, AtenTensorHandle history_handle,
                                                    AtenTensorHandle biased_handle, AtenTensorHandle biases_handle,
                                                    AtenTensorHandle noise_handle, int64_t most,
                                                    AtenTensorHandle* result) {
  return guarded("draw_tokens", [&] {
    const Tensor all = Tensor(logits_handle, "logits").shaped({kAny, kAny});
    const int64_t rows = all.size(0), vocabulary = all.size(1);
    const int64_t noise_width = kRaceLanes + ceil_div(vocabulary, kRaceLanes);
    const Tensor past = Tensor(history_handle, "history").shaped({rows, kAny});
    const Tensor chosen = Tensor(biased_handle, "biased").shaped({rows, kAny});
    const int64_t reach = past.size(1), bias_count = chosen.size(1);
    const float* logits = all.data<float>();
    const float* settings = Tensor(settings_handle, "settings").shaped({rows, 7}).data<float>();
    const int32_t* counts = Tensor(counts_handle, "counts").shaped({rows, 3}).data<int32_t>();
    const int32_t *history = past.data<int32_t>(), *biased = chosen.data<int32_t>();
    const float* biases = Tensor(biases_handle, "biases").shaped({rows, bias_count}).data<float>();
    const float* noise = Tensor(noise_handle, "noise").shaped({rows, noise_width}).data<float>();

    require(1 <= most && most <= vocabulary, "most", "must be from 1 to the vocabulary");
    const auto is_token = [&](int32_t id) { return 0 <= id && id < vocabulary; };
    require(std::all_of(history, history + rows * reach, is_token) &&
                std::all_of(biased, biased + rows * bias_count, is_token),
            "a token", "is out of range");
    for (int64_t row = 0; row < rows; ++row) {
      const auto [repeated, generated, logprobs] = load<Counts>(counts + 3 * row);
      require(std::min(repeated, generated) >= 0 && std::max(repeated, generated) <= reach && logprobs <= most,
              "a count", "is out of range");
    }

    const Scratch scratch((vocabulary + reach) * 4 + 2 * most * sizeof(Candidate));
    float* drawn = Tensor::allocate(rows, kRanked + 2 * most, result);
    for_each_item<int>(rows, [&](int64_t row, int64_t, int&) {
      float* own = scratch.mine();
      const Draw draw{vocabulary,
                      most,
                      logits + row * vocabulary,
                      load<Settings>(settings + 7 * row),
                      load<Counts>(counts + 3 * row),
                      history + row * reach,
                      biased + row * bias_count,
                      biases + row * bias_count,
                      bias_count,
                      noise + row * noise_width,
                      own,
                      reinterpret_cast<int32_t*>(own + vocabulary),
                      reinterpret_cast<Candidate*>(own + vocabulary + reach)};
      draw.run(drawn + row * (kRanked + 2 * most));
    });
  });
}

}  // namespace oe
