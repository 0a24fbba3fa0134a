// Routed experts as a grouped product: each expert's weights are read once, for its own tokens, or not at all.
#include <memory>

#include "product.h"

namespace oe {
namespace {

// The tokens of each expert, in order, cut into groups that fit a thread's cache.
struct Routing {
  struct Group {
    int64_t expert, first, size;  // `first` is among the assignments
  };
  struct Assignment {
    int32_t token;
    float gate;
  };
  std::vector<Group> groups;
  std::vector<Assignment> assignments;
  int64_t largest = 0;

  Routing(const float* gates, int64_t tokens, int64_t experts, int64_t most_rows) {
    std::vector<int64_t> next(experts + 1);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t e = 0; e < experts; ++e) next[e + 1] += gates[t * experts + e] != 0;
    }
    for (int64_t e = 0; e < experts; ++e) {
      for (int64_t count = next[e + 1], parts = ceil_div(count, most_rows), p = 0; p < parts; ++p) {
        const Share part(count, parts, p);
        groups.push_back({e, next[e] + part.begin, part.size});
        largest = std::max(largest, part.size);
      }
      next[e + 1] += next[e];
    }
    assignments.resize(next[experts]);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t e = 0; e < experts; ++e) {
        if (const float gate = gates[t * experts + e]; gate != 0) assignments[next[e]++] = {int32_t(t), gate};
      }
    }
  }
};

template <class F>
struct Experts {
  const Routing& routing;
  int64_t hidden;
  Weight<F> gate, up, down;
  bool scales_input;

  // Each group's silu(gate) * up, already weighted, and staged as the second product reads it.
  void widen(const float* x, float* inner) const {
    const int64_t strips = gate.strips(), staged_words = routing.largest * gate.words();
    const Scratch scratch(staged_words * 4 + std::max(spare_bytes(gate), spare_bytes(up)));
    const auto pair = [&](int64_t item) {
      const int64_t expert = routing.groups[item / strips].expert;
      return Pair<F>::gated(gate.of_expert(expert), up.of_expert(expert), item % strips);
    };
    for_each_item<Held>(routing.groups.size() * strips, [&](int64_t item, int64_t next, Held& held) {
      const Routing::Group group = routing.groups[item / strips];
      const Routing::Assignment* own = &routing.assignments[group.first];
      const Staged<F> staged{scratch.mine(), group.size, gate.words()};
      if (held.changes_to(item / strips)) staged.fill(hidden, [&](int64_t r) { return x + own[r].token * hidden; });
      multiply_pair(staged, pair(item), pair(next == kNoItem ? item : next), staged.data + staged_words,
                    [&](Share tile, const Vec(*sums)[kStrips]) {
                      keep(sums, own + tile.begin, tile.size, item % strips,
                           inner + (group.first + tile.begin) * down.words());
                    });
    });
  }

  void keep(const Vec (*sums)[kStrips], const Routing::Assignment* own, int64_t rows, int64_t strip, float* to) const {
    constexpr int kWords = kLanes / F::kValuesPerWord;  // that one strip of a row takes
    const auto place = [&](int64_t word) { return to + word / kLanes * rows * kLanes + word % kLanes; };
    for (int64_t r = 0; r < rows; ++r) {
      const Vec inside = scales_input ? sums[r][0] * own[r].gate : sums[r][0];
      F::put(place(strip * kWords) + r * kLanes, silu(inside) * sums[r][1] * own[r].gate);
    }
    if (strip + 1 < gate.strips()) return;
    for (int64_t word = gate.strips() * kWords; word < down.words(); word += kWords) {  // the depth's padding
      for (int64_t r = 0; r < rows; ++r) F::put(place(word) + r * kLanes, Vec{});
    }
  }

  // An item is a band of the result's columns, through every expert in turn. So no two threads add to one value, and
  // the order of the sum is the same in every run.
  void narrow(float* inner, int64_t tokens, float* out) const {
    const int64_t pairs = ceil_div(down.strips(), kStrips), groups = routing.groups.size();
    const int64_t bands = routing.largest <= kRows ? pairs : std::min<int64_t>(pairs, 4 * thread_count());
    const Scratch scratch(spare_bytes(down));
    const auto pair = [&](int64_t group, int64_t index) {
      return Pair<F>::neighbours(down.of_expert(routing.groups[group].expert), index * kStrips);
    };
    for_each_item<int>(bands, [&](int64_t item, int64_t next, int) {
      const Share band(pairs, bands, item);
      const int64_t end = band.begin + band.size, after = Share(pairs, bands, next == kNoItem ? item : next).begin;
      for (int64_t t = 0; t < tokens; ++t) {
        float* row = out + t * hidden;
        std::fill(row + band.begin * kStrips * kLanes, row + std::min(hidden, end * kStrips * kLanes), 0.f);
      }
      for (int64_t g = 0; g < groups; ++g) {
        const Routing::Group group = routing.groups[g];
        const Staged<F> staged{inner + group.first * down.words(), group.size, down.words()};
        for (int64_t p = band.begin; p < end; ++p) {
          const Pair<F> following = p + 1 < end      ? pair(g, p + 1)
                                    : g + 1 < groups ? pair(g + 1, band.begin)
                                                     : pair(0, after);
          multiply_pair(staged, pair(g, p), following, scratch.mine(), [&](Share tile, const Vec(*sums)[kStrips]) {
            add(sums, &routing.assignments[group.first + tile.begin], tile.size, p * kStrips * kLanes, out);
          });
        }
      }
    });
  }

  void add(const Vec (*sums)[kStrips], const Routing::Assignment* own, int64_t rows, int64_t column, float* out) const {
    for (int s = 0; s < kStrips && column < hidden; ++s, column += kLanes) {
      for (int64_t r = 0; r < rows; ++r) {
        float* to = out + own[r].token * hidden + column;
        store_first(to, load_first(to, hidden - column) + sums[r][s], hidden - column);
      }
    }
  }
};

}  // namespace

OE_EXPORT AOTITorchError aoti_torch_cpu_routed_experts(AtenTensorHandle x_handle, AtenTensorHandle gates_handle,
                                                       AtenTensorHandle gate, AtenTensorHandle up,
                                                       AtenTensorHandle down, int64_t width, int64_t /* top_k */,
                                                       int64_t scales_input, AtenTensorHandle* /* capacity */,
                                                       double /* share */, AtenTensorHandle* result) {
  return guarded("routed_experts", [&] {
    const Tensor x = Tensor(x_handle, "x").shaped({kAny, kAny});
    const Tensor gates = Tensor(gates_handle, "gates").shaped({x.size(0), kAny});
    const int64_t tokens = x.size(0), hidden = x.size(1), count = gates.size(1);
    Tensor(gate, "gate").with_format([&](auto format) {
      using F = decltype(format);
      const Weight<F> gate_weight({gate, "gate"}, count, width, hidden), up_weight({up, "up"}, count, width, hidden);
      const Weight<F> down_weight({down, "down"}, count, hidden, width);
      const int64_t most_rows = std::max<int64_t>(4 * kRows, kBlockBytes / (gate_weight.words() * 4));
      const Routing routing(gates.data<float>(), tokens, count, most_rows);
      const Experts<F> experts{routing, hidden, gate_weight, up_weight, down_weight, scales_input != 0};
      AtenTensorHandle handle;
      float* inner = Tensor::allocate(routing.assignments.size() + 1, down_weight.words(), &handle);
      const std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)> owner(
          handle, aoti_torch_delete_tensor_object);
      experts.widen(x.data<float>(), inner);
      experts.narrow(inner, tokens, Tensor::allocate(tokens, hidden, result));
    });
  });
}

OE_EXPORT AOTITorchError aoti_torch_cpu_admit(AtenTensorHandle chosen_handle, AtenTensorHandle offset_handle,
                                              AtenTensorHandle length_handle, AtenTensorHandle capacity_handle,
                                              AtenTensorHandle dropped_handle, AtenTensorHandle* result) {
  return guarded("admit", [&] {
    const Tensor mask = Tensor(chosen_handle, "chosen").shaped({kAny, kAny});
    const int64_t tokens = mask.size(0), experts = mask.size(1);
    const int64_t rows = Tensor(offset_handle, "offset").shaped({kAny}).size(0);
    const auto per_row = [&](AtenTensorHandle handle, const char* name) {
      return Tensor(handle, name).shaped({rows}).data<int32_t>();
    };
    const int32_t *offset = per_row(offset_handle, "offset"), *length = per_row(length_handle, "length");
    const int32_t* capacity = per_row(capacity_handle, "capacity");
    int32_t* dropped = per_row(dropped_handle, "dropped");
    const float* chosen = mask.data<float>();
    for (int64_t row = 0; row < rows; ++row) {
      require(offset[row] >= 0 && int64_t(offset[row]) + length[row] <= tokens, "a row", "lies outside the tokens");
    }
    std::vector<int32_t> taken(experts);
    float* kept = Tensor::allocate(tokens, experts, result);
    std::fill_n(kept, tokens * experts, 0.f);
    for (int64_t row = 0; row < rows; ++row) {
      std::fill(taken.begin(), taken.end(), 0);
      for (int64_t t = offset[row]; t < int64_t(offset[row]) + length[row]; ++t) {
        for (int64_t e = 0; e < experts; ++e) {
          if (chosen[t * experts + e] == 0) continue;
          kept[t * experts + e] = taken[e] < capacity[row];
          dropped[row] += taken[e]++ >= capacity[row];
        }
      }
    }
  });
}

}  // namespace oe
