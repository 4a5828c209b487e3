// From dot products to logits, as in formula/scores.py and formula/dropout.py. Both passes use it,
// so the weights that the backward pass recomputes are the forward pass's own.

#pragma once

#include <cmath>

#include "attention/cpu/elementary.h"
#include "attention/cpu/tables.h"

namespace jaxaclnn {

// One key against a vector of rows.
struct Scored {
  Floats logits;
  Ints seen;
  Floats cap_slope;  // the derivative of the capped score by the scaled one
  Floats distance;   // what ALiBi's slope multiplies
};

// What to subtract before exp: the row's maximum, or 0 while the row has seen nothing.
JAXACLNN_INLINE Floats ShiftFor(Floats row_max) {
  return ZeroUnless(row_max != -kInfinity, row_max);
}

// 1 / row_sum, or 0 for a row that has seen nothing.
inline float Reciprocal(float row_sum) { return row_sum == 0 ? 0 : 1 / row_sum; }

class Scoring {
 public:
  Scoring(const Call& call, const Rows& rows, int64_t most_rows)
      : scale(call.option("scale")),
        bias_scale(call.option("bias_scale")),
        keep_probability(call.option("keep_probability")),
        mask(call.array("mask"),
             call.option("mask_hides") ? Table::Kind::kHides : Table::Kind::kShows,
             MaskLayout(call)),
        bias(call.array("bias"), Table::Kind::kFloats, BiasLayout(call)),
        keep_bits_(call.array("keep_bits"), Table::Kind::kBits, Layout::kRagged),
        rows_(rows),
        cap_(call.option("softcap")),
        scale_over_cap_(cap_ ? call.option("scale") / call.option("softcap") : 0),
        alibi_root_(call.option("alibi_root")),
        keep_threshold_(call.option("keep_threshold")),
        key_words_(call.array("key_words")),
        slope_(call, "slope", most_rows),
        shift_(call, "shift", most_rows),
        diagonal_(call, "diagonal", most_rows),
        first_word_(call, "first_word", most_rows),
        second_word_(call, "second_word", most_rows) {}

  bool drops() const { return keep_bits_ || key_words_; }

  // Follows `rows` to a new job.
  void BeginJob() {
    if (slope_.array) slope_.Gather(rows_), shift_.Gather(rows_), diagonal_.Gather(rows_);
    if (key_words_) first_word_.Gather(rows_), second_word_.Gather(rows_);
  }

  // Calls `body(key, scored)` for `keys` of one block, in order. `dots_of(key)` gives their
  // products.
  template <class Dots, class Body>
  JAXACLNN_INLINE void ForEachKey(int64_t vector, Span keys, Dots dots_of, Body body) {
    first_row_ = vector * kLanes;
    keys_ = keys;
    if (mask) mask.Read(rows_, vector, keys, shown_);
    if (bias) bias.Read(rows_, vector, keys, biases_);
    if (keep_bits_) keep_bits_.Read(rows_, vector, keys, kept_);
    const Span plain = PlainKeys(vector, keys);
    const Floats factor = Splat(scale);
    for (int64_t key = keys.start; key < keys.stop; key++) {
      if (key == plain.start) {
        for (; key < plain.stop; key++) {
          body(key, Scored{dots_of(key) * factor, ~Ints{}, Splat(1), Floats{}});
        }
        if (key == keys.stop) break;
      }
      body(key, Score(key, dots_of(key)));
    }
  }

  // Whether a vector of rows sees and keeps all `keys`, with the scaled products as their logits.
  bool IsPlain(int64_t vector, Span keys) const {
    return !drops() && PlainKeys(vector, keys).size() == keys.size();
  }

  // Which pairs survive dropout, for a key of the latest `ForEachKey`.
  JAXACLNN_INLINE Ints Kept(int64_t key) const {
    if (keep_bits_) return kept_[key - keys_.start] != 0;
    const Sequence& sequence = *rows_.job->sequence;
    uint32_t word = key < sequence.keys ? key_words_.as<uint32_t>()[sequence.first_key + key] : 0;
    Words draw = (Load<Words>(&first_word_.rows[first_row_]) ^ word) * 0x85EBCA6B;
    draw = ((draw ^ draw >> 15) + Load<Words>(&second_word_.rows[first_row_])) * 0xC2B2AE35;
    return draw <= keep_threshold_;
  }

  const float scale, bias_scale, keep_probability;
  const Table mask, bias;

 private:
  template <class T>
  struct ByRow {
    ByRow(const Call& call, const char* name, int64_t most) : array(call.array(name)), rows(most) {}
    void Gather(const Rows& of) const { of.Gather(array, rows); }

    Array array;
    Buffer<T> rows;
  };

  // Those of `keys` that all the rows see, if their logits are just the scaled products.
  Span PlainKeys(int64_t vector, Span keys) const {
    if (mask || bias || cap_ || slope_.array) return {-1, -1};
    Span plain = keys;
    for (int64_t row = vector * kLanes; row < (vector + 1) * kLanes; row++) {
      plain.start = std::max<int64_t>(plain.start, rows_.start[row]);
      plain.stop = std::min<int64_t>(plain.stop, rows_.stop[row]);
    }
    return plain;
  }

  JAXACLNN_INLINE Scored Score(int64_t key, Floats dots) const {
    const int32_t j = key;
    Ints seen =
        (j >= Load<Ints>(&rows_.start[first_row_])) & (j < Load<Ints>(&rows_.stop[first_row_]));
    if (mask) seen &= shown_[key - keys_.start] != 0;
    Scored scored = {dots * scale, seen, Splat(1), Floats{}};
    if (cap_) {
      Floats squashed = Tanh(dots * scale_over_cap_);
      scored.logits = squashed * cap_;
      scored.cap_slope = 1 - squashed * squashed;
    }
    if (bias) scored.logits += bias_scale * biases_[key - keys_.start];
    if (slope_.array) {
      uint32_t packed_key = rows_.job->sequence->first_key + key;
      Ints steps = (Ints)(Load<Words>(&diagonal_.rows[first_row_]) - packed_key);
      scored.distance =
          Abs(__builtin_convertvector(steps, Floats) + Load(&shift_.rows[first_row_]));
      if (alibi_root_) scored.distance = Sqrt(scored.distance);
      scored.logits -= Load(&slope_.rows[first_row_]) * scored.distance;
    }
    return scored;
  }

  const Table keep_bits_;
  const Rows& rows_;
  const float cap_, scale_over_cap_;  // 0 without a cap
  const bool alibi_root_;
  const uint32_t keep_threshold_;
  const Array key_words_;
  const ByRow<float> slope_, shift_;
  const ByRow<uint32_t> diagonal_, first_word_, second_word_;

  int64_t first_row_ = 0;
  Span keys_;
  Entries shown_, biases_, kept_;
};

}  // namespace jaxaclnn
