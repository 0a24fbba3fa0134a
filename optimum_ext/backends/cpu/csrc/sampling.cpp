// Sampling tokens. Unlike in the portable form, a row pays only for what it asks, and the scores are never sorted.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "tensor.h"
#include "threads.h"

namespace oe {
namespace {

constexpr int64_t kNoiseLanes = 256;
enum Column { kToken, kBestScore, kLogprob, kRanked };

struct Settings {
  float temperature, top_k, top_p, min_p, repetition, presence, frequency;
};
struct Counts {
  int32_t repeated, generated, logprobs;
};

constexpr int kBlock = 64;
constexpr int64_t kColumns = 1024;  // whose maxima bound the k-th best score from below

// A bit for each lane that is set.
OE_INLINE uint64_t bits_of(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  uint64_t bits = 0;
  OE_UNROLL for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

OE_INLINE float sum(Vec values) {
  float total = 0;
  OE_UNROLL for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
  return total;
}

// Some tokens in the order of their ids, each with a score or a weight. NaN, which no comparison keeps, fills a last
// vector.
struct Tokens {
  float* values;
  int32_t* ids;
  int64_t size = 0;

  void gather(const float* all, int64_t vocabulary, float least) {
    int64_t count = 0;
    const int64_t whole = vocabulary / kBlock * kBlock;
    for (int64_t first = 0; first < whole; first += kBlock) {
      uint64_t bits = 0;
      OE_UNROLL for (int i = 0; i < kBlock; i += kLanes) bits |= bits_of(load(all + first + i) >= least) << i;
      for (; bits; bits &= bits - 1) ids[count++] = first + __builtin_ctzll(bits);
    }
    for (int64_t i = whole; i < vocabulary; ++i) ids[count] = i, count += all[i] >= least;
    for (int64_t i = 0; i < count; ++i) values[i] = all[ids[i]];
    end_at(count);
  }

  void keep(float least) {
    int64_t count = 0;
    for (int64_t i = 0; i < size; ++i) {
      const float value = values[i];
      values[count] = value, ids[count] = ids[i], count += value >= least;
    }
    end_at(count);
  }

  void end_at(int64_t count) { store(values + (size = count), splat(NAN)); }
};

// The largest threshold at which the values that reach it add up to `needed`, each counting as worth(value); -inf if
// there is none. It is found a bit at a time, since sorting would mispredict a branch for every other value.
template <class Worth>
float threshold(const float* values, int64_t size, float needed, Worth worth) {
  const auto at = [](uint32_t rank) {  // floats in their order
    const uint32_t bits = rank >> 31 ? rank << 1 >> 1 : ~rank;
    return load<float>(&bits);
  };
  constexpr uint32_t kLowest = 0x007fffff;  // -inf
  uint32_t rank = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float least = at(std::max(rank | bit, kLowest));
    Vec total{};
    for (int64_t i = 0; i < size; i += kLanes) total += load(values + i) >= least ? worth(load(values + i)) : Vec{};
    if (sum(total) >= needed) rank |= bit;
  }
  return at(std::max(rank, kLowest));
}

float kth_best(const float* values, int64_t size, int64_t k) {
  return threshold(values, size, k, [](Vec) { return splat(1); });
}

// The best score of each column. Returns the best of all, or NaN if there is one.
float column_maxima(const float* scores, int64_t size, float* maxima) {
  std::fill_n(maxima, kColumns, -INFINITY);
  Ints is_nan{};
  const auto fold = [&](int64_t i, Vec values) {
    is_nan |= values != values;
    store(maxima + i % kColumns, max(values, load(maxima + i % kColumns)));
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) fold(i, load(scores + i));
  Vec last = splat(-INFINITY), best = last;
  std::memcpy(&last, scores + i, (size - i) * sizeof(float));
  fold(i, last);
  for (i = 0; i < kColumns; i += kLanes) best = max(best, load(maxima + i));
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, best[lane]);
  return bits_of(is_nan) ? NAN : top;
}

// Writes exp((score - top) / temperature) to `weights`, which may be `scores`, and returns their sum.
float weigh(const float* scores, int64_t size, float top, float temperature, float* weights) {
  const float scale = std::max(kLog2E / temperature, FLT_MIN);  // not 0, which times -inf is NaN
  double total = 0;
  for (int64_t first = 0; first < size; first += kColumns) {  // a part at a time, so that light tokens aren't lost
    const int64_t end = std::min(size, first + kColumns);
    Vec part{};
    int64_t i = first;
    for (; i + kLanes <= end; i += kLanes) {
      const Vec weight = exp2((load(scores + i) - top) * scale);
      store(weights + i, weight);
      part += weight;
    }
    if (i < end) {
      store_first(weights + i, exp2((load_first(scores + i, end - i) - top) * scale), end - i);
      part += load_first(weights + i, end - i);
    }
    total += sum(part);
  }
  return total;
}

// One row's inputs, and its thread's memory.
struct RowSampler {
  int64_t vocabulary, max_top_k, most_ranked;
  const float* logits;
  Settings settings;
  Counts counts;
  const int32_t *history, *biased;
  const float* biases;
  int64_t bias_count;
  const float* noise;
  float *maxima, *scratch_scores;
  Tokens candidates;
  int32_t* sorted;

  const float* penalise() const {
    const bool is_biased = std::any_of(biases, biases + bias_count, [](float bias) { return bias != 0; });
    if (!counts.repeated && !counts.generated && !is_biased) return logits;
    std::copy_n(logits, vocabulary, scratch_scores);
    for (int64_t i = 0; i < counts.repeated; ++i) {
      const float logit = logits[history[i]];
      scratch_scores[history[i]] = logit < 0 ? logit * settings.repetition : logit / settings.repetition;
    }
    int32_t* const end = std::copy_n(history, counts.generated, sorted);
    std::sort(sorted, end);
    for (int32_t *run = sorted, *next; run < end; run = next) {
      next = std::upper_bound(run, end, *run);
      scratch_scores[*run] -= settings.presence + settings.frequency * (next - run);
    }
    for (int64_t i = 0; i < bias_count; ++i) scratch_scores[biased[i]] += biases[i];
    return scratch_scores;
  }

  // Keeps the `count` best tokens, and any that tie with the last. `maxima` must be of these scores.
  void keep_best(const float* scores, int64_t count) {
    candidates.gather(scores, vocabulary, count <= kColumns ? kth_best(maxima, kColumns, count) : -INFINITY);
    if (candidates.size > count) candidates.keep(kth_best(candidates.values, candidates.size, count));
  }

  float nucleus(float total) const { return std::max(settings.top_p * total, 1.f); }  // the best token at least

  // Leaves the weights of what the filters keep.
  void filter(const float* scores, float top) {
    const int64_t top_k = settings.top_k >= 1 ? int64_t(std::min<float>(settings.top_k, max_top_k)) : 1;
    float total;
    if (top_k < vocabulary) {
      keep_best(scores, top_k);
      total = weigh(candidates.values, candidates.size, top, settings.temperature, candidates.values);
    } else {
      total = weigh(scores, vocabulary, top, settings.temperature, scratch_scores);
      // All tokens lighter than this together weigh less than what top_p leaves out. Usually far fewer are enough.
      const float safe = (1 - settings.top_p) * total / vocabulary / 2;
      candidates.gather(scratch_scores, vocabulary, safe * 32);
      if (safe > 0 && std::accumulate(candidates.values, candidates.values + candidates.size, 0.) < nucleus(total)) {
        candidates.gather(scratch_scores, vocabulary, safe);
      }
    }
    float least = settings.min_p;
    if (settings.top_p < 1) {
      least = std::max(
          least, threshold(candidates.values, candidates.size, nucleus(total), [](Vec weight) { return weight; }));
    }
    if (least > 0) candidates.keep(std::min(least, 1.f));
  }

  // The Gumbel-max trick in two levels: first a lane, and then a token within it.
  int32_t pick() const {
    float lanes[kNoiseLanes] = {}, best = -1;
    for (int64_t i = 0; i < candidates.size; ++i)
      lanes[uint32_t(candidates.ids[i]) % kNoiseLanes] += candidates.values[i];
    for (int64_t lane = 0; lane < kNoiseLanes; ++lane) lanes[lane] *= noise[lane];
    const int64_t lane = std::max_element(lanes, lanes + kNoiseLanes) - lanes;
    int32_t winner = 0;
    for (int64_t i = 0; i < candidates.size; ++i) {
      if (uint32_t(candidates.ids[i]) % kNoiseLanes != lane) continue;
      if (const float noisy = candidates.values[i] * noise[kNoiseLanes + candidates.ids[i] / kNoiseLanes];
          noisy > best) {
        best = noisy, winner = candidates.ids[i];
      }
    }
    return winner;
  }

  int32_t first_with(const float* scores, float top) const {
    int64_t i = 0;
    while (i + kLanes < vocabulary && !bits_of(load(scores + i) == top)) i += kLanes;
    return std::find(scores + i, scores + vocabulary, top) - scores;
  }

  void report_logprobs(int32_t token, float* result) {
    const float top = column_maxima(logits, vocabulary, maxima);
    const float normaliser = top + std::log(weigh(logits, vocabulary, top, 1, scratch_scores));
    result[kLogprob] = logits[token] - normaliser;
    if (!counts.logprobs) return;
    keep_best(logits, counts.logprobs);
    const int64_t count = std::min<int64_t>(counts.logprobs, candidates.size);
    std::partial_sort(candidates.ids, candidates.ids + count, candidates.ids + candidates.size,
                      [&](int32_t a, int32_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
    for (int64_t rank = 0; rank < count; ++rank) {
      result[kRanked + 2 * rank] = candidates.ids[rank];
      result[kRanked + 2 * rank + 1] = logits[candidates.ids[rank]] - normaliser;
    }
  }

  void run(float* result) {
    std::fill_n(result, kRanked + 2 * most_ranked, 0.f);
    const float* scores = penalise();
    const float top = result[kBestScore] = column_maxima(scores, vocabulary, maxima);
    if (std::isnan(top)) return;
    const bool is_greedy = !(settings.temperature > 0) || std::isinf(top);
    if (!is_greedy) filter(scores, top);
    const int32_t token = is_greedy ? first_with(scores, top) : pick();
    result[kToken] = token;
    if (counts.logprobs >= 0) report_logprobs(token, result);
  }
};

// A call's inputs, as `ops.sample_tokens` describes them.
struct SamplingBatch {
  int64_t rows, vocabulary, reach, bias_count, max_top_k, most_ranked;
  const float *logits, *settings;
  const int32_t *counts, *history, *biased;
  const float *biases, *noise;
  const int32_t* places;  // each row's among the logits, or null for the first ones

  int64_t noise_width() const { return kNoiseLanes + ceil_div(vocabulary, kNoiseLanes); }

  void check() const {
    const auto is_token = [&](int32_t id) { return 0 <= id && id < vocabulary; };
    require(std::all_of(history, history + rows * reach, is_token) &&
                std::all_of(biased, biased + rows * bias_count, is_token),
            "a token", "is out of range");
    for (int64_t row = 0; row < rows; ++row) {
      const auto [repeated, generated, logprobs] = load<Counts>(counts + 3 * row);
      require(std::min(repeated, generated) >= 0 && std::max(repeated, generated) <= reach && logprobs <= most_ranked,
              "a count", "is out of range");
    }
  }

  void run(float* results) const {
    const int64_t room = round_up(vocabulary, kLanes) + kLanes;
    const Scratch scratch((kColumns + 3 * room + reach) * sizeof(float));
    for_each_item(rows, [&](int64_t row) {
      float* const memory = scratch.mine() + kColumns;
      RowSampler{vocabulary,
                 max_top_k,
                 most_ranked,
                 logits + (places ? places[row] : row) * vocabulary,
                 load<Settings>(settings + 7 * row),
                 load<Counts>(counts + 3 * row),
                 history + row * reach,
                 biased + row * bias_count,
                 biases + row * bias_count,
                 bias_count,
                 noise + row * noise_width(),
                 scratch.mine(),
                 memory,
                 {memory + room, reinterpret_cast<int32_t*>(memory + 2 * room)},
                 reinterpret_cast<int32_t*>(memory + 3 * room)}
          .run(results + row * (kRanked + 2 * most_ranked));
    });
  }
};

void sample(Handle logits, Handle settings, Handle counts, Handle history, Handle biased, Handle biases, Handle noise,
            Handle places, int64_t max_top_k, int64_t most_ranked, Handle result) {
  const Tensor all = Tensor(logits, "logits").shaped({kAny, kAny});
  const int64_t rows = places ? Tensor(places, "places").shaped({kAny}).size(0) : all.size(0), vocabulary = all.size(1);
  const Tensor past = Tensor(history, "history").shaped({rows, kAny});
  const Tensor chosen = Tensor(biased, "biased").shaped({rows, kAny});
  SamplingBatch batch{rows, vocabulary, past.size(1), chosen.size(1), max_top_k, most_ranked, all.data<float>()};
  batch.settings = Tensor(settings, "settings").shaped({rows, 7}).data<float>();
  batch.counts = Tensor(counts, "counts").shaped({rows, 3}).data<int32_t>();
  batch.history = past.data<int32_t>(), batch.biased = chosen.data<int32_t>();
  batch.biases = Tensor(biases, "biases").shaped({rows, batch.bias_count}).data<float>();
  batch.noise = Tensor(noise, "noise").shaped({rows, batch.noise_width()}).data<float>();
  batch.places = places ? Tensor(places, "places").data<int32_t>() : nullptr;
  for (int64_t row = 0; places && row < rows; ++row) {
    require(batch.places[row] >= 0 && batch.places[row] < all.size(0), "a row of logits", "is out of range");
  }
  require(max_top_k >= 1 && most_ranked >= 0 && most_ranked <= vocabulary, "most", "is out of range");
  batch.check();
  batch.run(result_matrix(result, rows, kRanked + 2 * most_ranked));
}

void sample_tokens(Handle logits, Handle settings, Handle counts, Handle history, Handle biased, Handle biases,
                   Handle noise, int64_t most, Handle result) {
  sample(logits, settings, counts, history, biased, biases, noise, nullptr, most, most, result);
}

// `sample_tokens` with any top_k, from the rows of logits at `places`, or else from each.
void sample_rows(Handle logits, Handle settings, Handle counts, Handle history, Handle biased, Handle biases,
                 Handle noise, Handle places, int64_t most_ranked, Handle result) {
  sample(logits, settings, counts, history, biased, biases, noise, places, INT32_MAX, most_ranked, result);
}

OE_KERNEL(sample_tokens);
OE_KERNEL(sample_rows);

}  // namespace
}  // namespace oe
