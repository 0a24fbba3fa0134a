// Routed experts as a grouped product: each expert's weights are read once, for the tokens routed to it, or not at all.
#include <optional>

#include "blockwise.h"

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

// What an expert does between its products, as ops/experts.py defines it.
struct Activation {
  enum Kind { kSilu, kGeluTanh, kSquaredRelu, kClippedSwiglu };

  Activation(int64_t kind, double slope, double limit, Handle gate_bias, Handle up_bias, bool is_gated, int64_t experts,
             int64_t width)
      : kind(Kind(kind & 3)), slope(slope), limit(limit), is_gated(is_gated), width(width) {
    require(kind == this->kind, "the activation", "is unknown");
    if (gate_bias) gate_biases = Tensor(gate_bias, "gate_bias").shaped({experts, width}).data<float>();
    if (up_bias) up_biases = Tensor(up_bias, "up_bias").shaped({experts, width}).data<float>();
  }

  OE_INLINE Vec operator()(Vec gate, Vec up, int64_t expert, int64_t column) const {
    return kind == kSilu && is_gated && !gate_biases && !up_biases ? silu(gate) * up : other(gate, up, expert, column);
  }

  __attribute__((noinline)) Vec other(Vec gate, Vec up, int64_t expert, int64_t column) const {
    if (gate_biases) gate += load_first(gate_biases + expert * width + column, width - column);
    if (up_biases) up += load_first(up_biases + expert * width + column, width - column);
    if (kind == kClippedSwiglu) {
      gate = gate > limit ? splat(limit) : gate;
      up = (up > limit ? splat(limit) : up < -limit ? splat(-limit) : up) + 1.f;
    }
    const Vec inside = kind == kGeluTanh ? 1.59576912f * (gate + 0.044715f * gate * gate * gate)
                       : kind == kSilu   ? gate
                                         : slope * gate;
    const Vec value = kind == kSquaredRelu ? (gate < 0.f ? Vec{} : gate * gate) : gate / (1.f + exp2(inside * -kLog2E));
    return is_gated ? value * up : value;
  }

  Kind kind;
  float slope, limit;
  bool is_gated;
  int64_t width;
  const float *gate_biases = nullptr, *up_biases = nullptr;
};

// Each group's activations, already weighted. Calls keep(first, rows, row, strip, values) for each row of each
// tile, where `first` is among the assignments.
template <int Strips, class F, class Keep>
void gate_and_up(const Routing& routing, const float* x, int64_t hidden, const Weight<F>& gate, const Weight<F>& up,
                 const Activation& activation, bool scales_input, Keep keep) {
  const PanelLayout<F, Strips> layout(gate, up, activation.is_gated, routing.largest);
  const int64_t panels = layout.count, staged_words = routing.largest * gate.words();
  const Scratch scratch(staged_words * 4 + std::max(gate.spare_bytes(), up.spare_bytes()));
  const auto panel = [&](int64_t item) { return layout.panel(item % panels, routing.groups[item / panels].expert); };
  for_each_item<ProductState>(routing.groups.size() * panels, [&](int64_t item, int64_t next, ProductState& current) {
    const Routing::Group group = routing.groups[item / panels];
    const Routing::Assignment* assigned = &routing.assignments[group.first];
    const Staged staged(gate, scratch.mine(), group.size);
    if (current.changes_to(item / panels))
      stage(gate, staged, [&](int64_t r) { return x + assigned[r].token * hidden; });
    const auto finish = [&](Share tile, const Vec(*sums)[Strips]) {
      for (int o = 0; o < layout.outputs; ++o) {
        const int64_t strip = layout.strip(item % panels, o);
        for (int64_t r = 0; r < tile.size && strip < gate.strips(); ++r) {
          const float weight = assigned[tile.begin + r].gate, inside = scales_input ? weight : 1.f;
          const Vec* pair = sums[r] + (layout.is_gated ? 2 * o : o);
          const Vec values = activation(pair[0] * inside, pair[layout.is_gated] * inside, group.expert, strip * kLanes);
          keep(group.first + tile.begin, tile.size, r, strip, scales_input ? values : values * weight);
        }
      }
    };
    multiply_panel(staged, panel(item), panel(next == kNoItem ? item : next), staged.data + staged_words, finish);
  });
}

// An item is a band of the result's columns, through every expert in turn. So no two threads add to one value, and
// the order of the sum is the same in every run.
template <int Strips, class F>
void down_project(const Routing& routing, float* inner, const Weight<F>& down, int64_t tokens, int64_t hidden,
                  float* out) {
  using Sums = const Vec(*)[Strips];
  constexpr int kAhead = std::max(kRows, kRowsOf<F>);
  const PanelLayout<F, Strips> layout(down, down, false, routing.largest);
  const int64_t groups = routing.groups.size(), bands = std::min<int64_t>(layout.count, 4 * thread_count());
  const Scratch scratch(down.spare_bytes());
  const auto panel = [&](int64_t group, int64_t index) { return layout.panel(index, routing.groups[group].expert); };
  const auto each_strip = [&](int64_t index, auto visit) {
    for (int s = 0; s < Strips; ++s) {
      if (const int64_t column = layout.strip(index, s) * kLanes; column < hidden) visit(s, column, hidden - column);
    }
  };
  for_each_item<Amx>(bands, [&](int64_t item, int64_t next, Amx&) {
    const Share band(layout.count, bands, item), after(layout.count, bands, next == kNoItem ? item : next);
    const int64_t end = band.begin + band.size;
    for (float* row = out; row < out + tokens * hidden; row += hidden) {
      for (int64_t i = band.begin; i < end; ++i) {
        each_strip(i, [&](int, int64_t column, int64_t left) { store_first(row + column, Vec{}, left); });
      }
    }
    for (int64_t g = 0; g < groups; ++g) {
      const Routing::Group group = routing.groups[g];
      const Routing::Assignment* assigned = &routing.assignments[group.first];
      const Staged staged(down, inner + group.first * down.words(), group.size);
      for (int64_t i = band.begin; i < end; ++i) {
        const auto following = i + 1 < end      ? panel(g, i + 1)
                               : g + 1 < groups ? panel(g + 1, band.begin)
                                                : panel(0, after.begin);
        multiply_panel(staged, panel(g, i), following, scratch.mine(), [&](Share tile, Sums sums) {
          each_strip(i, [&](int s, int64_t column, int64_t left) {
            for (int64_t r = 0; r < tile.size; ++r) {
              float* to = out + assigned[tile.begin + r].token * hidden + column;
              store_first(to, load_first(to, left) + sums[r][s], left);
            }
          });
          // The tokens' rows are scattered, so the next tile's are fetched while it is multiplied.
          for (int64_t r = tile.begin + tile.size; r < std::min(group.size, tile.begin + tile.size + kAhead); ++r) {
            prefetch(out + assigned[r].token * hidden + layout.strip(i, 0) * kLanes);
          }
        });
      }
    }
  });
}

// A row for each assignment.
struct Inner : Allocation {
  Inner(const Routing& routing, int64_t width) : Allocation((routing.assignments.size() + 1) * width * sizeof(float)) {}
};

template <class F>
Routing route(const Tensor& gates, const Weight<F>& gate) {
  const int64_t most_rows = std::max<int64_t>(4 * kRows, kBlockBytes / (gate.words() * 4));
  return {gates.data<float>(), gates.size(0), gates.size(1), most_rows};
}

void routed_experts(Handle x_handle, Handle gates_handle, Handle gate, Handle up, Handle down, int64_t width,
                    int64_t /* top_k */, int64_t scales_input, Handle /* capacity */, double /* share */, int64_t kind,
                    double slope, double limit, Handle gate_bias, Handle up_bias, Handle result) {
  const Tensor x = Tensor(x_handle, "x").shaped({kAny, kAny});
  const Tensor gates = Tensor(gates_handle, "gates").shaped({x.size(0), kAny});
  const int64_t tokens = x.size(0), hidden = x.size(1), count = gates.size(1);
  const Activation activation(kind, slope, limit, gate_bias, up_bias, up, count, width);
  if (!up) up = gate;
  Tensor(gate, "gate").with_format([&](auto format) {
    using F = decltype(format);
    const Weight<F> gate_weight({gate, "gate"}, count, width, hidden), up_weight({up, "up"}, count, width, hidden);
    const Weight<F> down_weight({down, "down"}, count, hidden, width);
    const Routing routing = route(gates, gate_weight);
    const int64_t words = down_weight.words(), last = gate_weight.strips() - 1;
    const Inner inner(routing, words);
    // Straight into the form that the second product reads.
    const auto keep = [=, data = inner.floats()](int64_t first, int64_t rows, int64_t row, int64_t strip, Vec values) {
      constexpr int kWords = kLanes / F::kValuesPerWord;  // that one strip of a row takes
      const auto place = [&](int64_t at) {
        return data + first * words + (at / kLanes * rows + row) * kLanes + at % kLanes;
      };
      F::put(place(strip * kWords), values);
      for (int64_t at = (last + 1) * kWords; strip == last && at < words; at += kWords) F::put(place(at), Vec{});
    };
    with_strips(gate_weight, routing.largest, [&](auto strips) {
      gate_and_up<strips>(routing, x.data<float>(), hidden, gate_weight, up_weight, activation, scales_input, keep);
      down_project<strips>(routing, inner.floats(), down_weight, tokens, hidden, result_matrix(result, tokens, hidden));
    });
  });
}

void routed_codes(Handle x_handle, Handle gates_handle, Handle gate, Unused, Unused, int64_t form, Handle up, Unused,
                  Unused, int64_t up_form, Handle down, Unused, Unused, int64_t down_form, int64_t width, int64_t top_k,
                  int64_t scales_input, Handle /* capacity */, double /* share */, int64_t kind, double slope,
                  double limit, Handle gate_bias, Handle up_bias, Handle result) {
  const Tensor x = Tensor(x_handle, "x").shaped({kAny, kAny});
  const Tensor gates = Tensor(gates_handle, "gates").shaped({x.size(0), kAny});
  const int64_t tokens = x.size(0), hidden = x.size(1), count = gates.size(1), padded = round_up(width, kLanes);
  require(!up || up_form == form, "up", "has another form than gate");
  const Activation activation(kind, slope, limit, gate_bias, up_bias, up, count, width);
  if (!up) up = gate;
  const Codes gate_codes({gate, "gate"}, form, count, width, hidden), up_codes({up, "up"}, form, count, width, hidden);
  const Codes down_codes({down, "down"}, down_form, count, hidden, width);
  std::optional<Routing> routing;
  std::optional<Inner> plain;  // a block is rounded as a whole, so not until all its strips are there
  const int64_t usual_rows = ceil_div(tokens * std::clamp<int64_t>(top_k, 1, count), count);
  with_format(gate_codes, usual_rows, [&](auto as_weight) {
    const auto gate_weight = as_weight(gate_codes), up_weight = as_weight(up_codes);
    plain.emplace(routing.emplace(route(gates, gate_weight)), padded);
    const auto keep = [=, data = plain->floats()](int64_t first, int64_t, int64_t row, int64_t strip, Vec values) {
      store(data + (first + row) * padded + strip * kLanes, values);
    };
    with_strips(gate_weight, routing->largest, [&](auto strips) {
      gate_and_up<strips>(*routing, x.data<float>(), hidden, gate_weight, up_weight, activation, scales_input, keep);
    });
  });
  with_format(down_codes, usual_rows, [&](auto as_weight) {
    const auto weight = as_weight(down_codes);
    const Inner inner(*routing, weight.words());
    for_each_item(routing->groups.size(), [&](int64_t item) {
      const Routing::Group& group = routing->groups[item];
      stage(weight, {weight, inner.floats() + group.first * weight.words(), group.size},
            [&](int64_t r) { return plain->floats() + (group.first + r) * padded; });
    });
    with_strips(weight, routing->largest, [&](auto strips) {
      down_project<strips>(*routing, inner.floats(), weight, tokens, hidden, result_matrix(result, tokens, hidden));
    });
  });
}

void admit(Handle chosen_handle, Handle offset_handle, Handle length_handle, Handle capacity_handle,
           Handle dropped_handle, Handle result) {
  const Tensor mask = Tensor(chosen_handle, "chosen").shaped({kAny, kAny});
  const int64_t tokens = mask.size(0), experts = mask.size(1);
  const int64_t rows = Tensor(offset_handle, "offset").shaped({kAny}).size(0);
  const auto per_row = [&](Handle handle, const char* name) {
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
  float* admitted = result_matrix(result, tokens, experts);
  std::fill_n(admitted, tokens * experts, 0.f);
  for (int64_t row = 0; row < rows; ++row) {
    std::fill(taken.begin(), taken.end(), 0);
    for (int64_t t = offset[row]; t < int64_t(offset[row]) + length[row]; ++t) {
      for (int64_t e = 0; e < experts; ++e) {
        if (chosen[t * experts + e] == 0) continue;
        admitted[t * experts + e] = taken[e] < capacity[row];
        dropped[row] += taken[e]++ >= capacity[row];
      }
    }
  }
}

OE_KERNEL(routed_experts);
OE_KERNEL(routed_codes);
OE_KERNEL(admit);

}  // namespace
}  // namespace oe
