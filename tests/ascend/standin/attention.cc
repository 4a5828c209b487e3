// aclnnFlashAttentionVarLenScoreV2 and aclnnFlashAttentionUnpaddingScoreGradV2.

#include <algorithm>
#include <cfloat>
#include <optional>

#include "cann.h"

namespace {

struct Options {
  I prefix, query_ends, key_ends, query_start, key_start;
  double scale, keep_prob;
  i64 pre, next, heads;
  char* layout;
  i64 inner_precise, mode, pse_type;
};

struct Sequence {
  i64 b, first_query, queries, first_key, keys, earlier_pairs;
  i64 d() const { return keys - queries; }
};

// One head of some rows, as floats.
struct Matrix {
  i64 width;
  std::vector<float> values;

  Matrix(const aclTensor& x, i64 first, i64 rows, i64 head) : width(x.shape[2]) {
    for (i64 r = 0; r < rows; ++r) {
      for (i64 c = 0; c < width; ++c) values.push_back(x.Load(x.At(first + r, head, c)));
    }
  }
  const float* operator[](i64 row) const { return values.data() + row * width; }
};

float Dot(const float* a, const float* b, i64 width) {
  double sum = 0;
  for (i64 c = 0; c < width; ++c) sum += double(a[c]) * b[c];
  return sum;
}

// What both operators validate, and the scores that both compute.
struct Call : Options {
  aclTensor query, key, value;
  std::optional<aclTensor> shift, drop, mask;
  std::vector<Sequence> sequences;
  std::vector<i64> prefixes;
  i64 start = 0, longest_queries = 0, longest_keys = 0, band_sequence = -1;
  bool repair;

  Call(T q, T k, T v, T real_shift, T drop_mask, T atten_mask, const Options& options)
      : Options(options), query(Given("query", q)), key(Given("key", k)), value(Given("value", v)) {
    if (!layout) throw Refusal{161001, "inputLayout is null"};
    REQUIRE(std::string(layout) == "TND");
    REQUIRE(query.type == F32 || query.type == F16 || query.type == BF16);
    REQUIRE(query.shape.size() == 3 && key.shape.size() == 3 && value.shape.size() == 3);
    Expect("key", k, query.type, {key.shape[0], key.shape[1], query.shape[2]});
    Expect("value", v, query.type, {key.shape[0], key.shape[1], value.shape[2]});
    REQUIRE(query.size() > 0 && key.size() > 0 && value.size() > 0);
    REQUIRE(query.shape[0] <= 1 << 20 && key.shape[0] <= 1 << 20);
    REQUIRE(heads == query.shape[1] && heads <= 256 && heads % key.shape[1] == 0);
    REQUIRE(value.shape[2] <= query.shape[2] && query.shape[2] <= 768);
    REQUIRE(keep_prob > 0 && keep_prob <= 1 && inner_precise >= 0 && inner_precise <= 2);
    REQUIRE(mode >= 0 && mode <= 8 && mode != 5 && pse_type >= 0 && pse_type <= 3);
    repair = inner_precise == 2;
    ReadLengths();
    if (atten_mask) CheckMask(mask.emplace(Given("attenMask", atten_mask)));
    if (real_shift) CheckShift(shift.emplace(Given("realShift", real_shift)));
    REQUIRE(real_shift || pse_type == 1);
    if (drop_mask) {
      const Sequence& last = sequences.back();
      i64 bits = heads * (last.earlier_pairs + last.queries * last.keys);
      drop = Given("dropMask", drop_mask);
      REQUIRE(drop->type == UINT8 && drop->shape.size() == 1 && 8 * drop->size() >= bits);
    }
  }

  void ReadLengths() {
    auto q_ends = Given("actualSeqQLen", query_ends), k_ends = Given("actualSeqKvLen", key_ends);
    REQUIRE(q_ends.size() == k_ends.size() && !q_ends.empty() && q_ends.size() <= 2048);
    i64 q = 0, k = 0, pairs = 0;
    for (size_t b = 0; b < q_ends.size(); ++b) {
      Sequence s{i64(b), q, q_ends[b] - q, k, k_ends[b] - k, pairs};
      REQUIRE(s.queries >= 0 && s.keys >= 0);
      sequences.push_back(s);
      q += s.queries, k += s.keys, pairs += s.queries * s.keys;
      longest_queries = std::max(longest_queries, s.queries);
      longest_keys = std::max(longest_keys, s.keys);
      if (s.queries > 0 && (mode == 7 || band_sequence < 0)) band_sequence = b;
    }
    REQUIRE(q <= query.shape[0] && k <= key.shape[0]);
  }

  void CheckMask(const aclTensor& m) {
    REQUIRE(m.type == BOOL || m.type == UINT8);
    if (mode <= 1) {
      CheckDenseShape(m.shape);
    } else {
      REQUIRE((m.shape == Shape{mode == 6 ? 3072 : 2048, 2048}));
      for (i64 r = 0; r < m.shape[0]; r += 307) {
        for (i64 c = 0; c < 2048; ++c) {
          if (m.As<uint8_t>(r, c) != (r < 2048 ? c > r : c >= 1024)) Violation("a wrong pattern");
        }
      }
    }
    if (mode == 6) prefixes = Given("prefix", prefix);
    REQUIRE(mode != 6 || (prefixes.size() == sequences.size() && prefixes.size() <= 1024));
    REQUIRE(mode != 0 || (next >= 0 && pre + next >= 0));
    REQUIRE(mode != 4 || (pre >= 0 && pre + next >= 0));
    for (const Sequence& s : sequences) {
      bool empty = s.queries == 0 || s.keys == 0, banded = s.b == band_sequence;
      REQUIRE(mode != 0 || empty || s.queries <= s.keys + pre);
      REQUIRE(mode != 3 || s.queries <= s.keys);
      REQUIRE(mode != 4 || empty || s.d() + next >= 0);
      REQUIRE(mode != 6 || (std::max<i64>(s.d(), 0) <= prefixes[s.b] && prefixes[s.b] <= s.keys));
      REQUIRE(mode != 7 || empty || s.queries <= s.keys);
      REQUIRE(mode != 7 || empty || !banded || (pre >= s.keys && -s.d() <= next && next <= 0));
      REQUIRE(mode != 8 || !banded || (pre >= s.keys && next >= -s.d()));
      if (mode == 6 && s.d() < 0 && prefixes[s.b] == 0) repair = true;
    }
  }

  void CheckDenseShape(const Shape& shape) const {
    i64 count = sequences.size(), sq = longest_queries, skv = longest_keys;
    const Sequence& last = sequences.back();
    Shape packed{last.first_query + last.queries, last.first_key + last.keys};
    if (shape == Shape{sq, skv} || shape == Shape{1, 1, sq, skv} || shape == packed) return;
    REQUIRE((shape == Shape{count, 1, sq, skv} || shape == Shape{count, heads, sq, skv}));
    if (packed != Shape{count * sq, count * skv}) Violation("own masks with unequal lengths");
  }

  // What only the backward operator refuses.
  void CheckBackward() const {
    if (!mask) return;
    bool is_matrix = mode <= 1 && mask->shape.size() == 2;
    REQUIRE(!is_matrix || (mask->shape == Shape{longest_queries, longest_keys}));
    for (const Sequence& s : sequences) {  // even an empty one
      bool banded = mode == 4 || (mode >= 7 && s.b == band_sequence);
      REQUIRE((mode != 0 && !banded) || pre + next > 0);
      REQUIRE(!banded || (-pre <= s.queries && -next <= s.keys));
    }
  }

  void CheckShift(const aclTensor& pse) {
    i64 count = sequences.size();
    REQUIRE(mode != 7);
    for (const Sequence& s : sequences) REQUIRE(s.queries > 0);
    if (pse_type >= 2) {
      REQUIRE(pse.type == F32 && (pse.shape == Shape{heads} || pse.shape == Shape{count, heads}));
      if (query_start && key_start) {
        start = Given("qStartIdx", query_start).at(0) - Given("kvStartIdx", key_start).at(0);
      }
      for (const Sequence& s : sequences) REQUIRE(mode != 8 || s.d() == (s.b ? 0 : start));
      return;
    }
    REQUIRE(pse.type == query.type && pse.shape.size() == 4);
    REQUIRE((pse.shape == Shape{pse.shape[0] == 1 ? 1 : count, heads, 1024, longest_keys}));
    bool banded = (mode == 0 || mode == 4) && next == 0 && pre >= longest_keys;
    REQUIRE(mask && (mode == 2 || mode == 3 || banded));
    for (const Sequence& s : sequences) REQUIRE(s.queries == s.keys);
  }

  bool DenseHides(const Sequence& s, i64 n, i64 i, i64 j) const {
    const Shape& shape = mask->shape;
    if (shape.size() == 4) return mask->As<uint8_t>(s.b % shape[0], n % shape[1], i, j);
    if (shape == Shape{longest_queries, longest_keys}) return mask->As<uint8_t>(i, j);
    return mask->As<uint8_t>(s.first_query + i, s.first_key + j);
  }

  bool Visible(const Sequence& s, i64 n, i64 i, i64 j) const {
    auto band = [&](i64 corner) { return -pre <= j - i - corner && j - i - corner <= next; };
    if (!mask) return true;
    if (mode <= 1) {
      bool visible = !DenseHides(s, n, i, j);
      if (mode == 0 && visible && !band(0)) Violation("the mask disagrees with the band");
      return visible;
    }
    if (mode == 4 || (mode >= 7 && s.b == band_sequence)) return band(s.d());
    if (mode == 2 || mode == 8) return j <= i;
    return j <= i + s.d() || (mode == 6 && j < prefixes[s.b]);
  }

  float Score(const Sequence& s, i64 n, i64 i, i64 j, float x) const {
    float factor = scale;
    if (!Visible(s, n, i, j)) return -FLT_MAX;
    if (!shift) return factor * x;
    if (pse_type >= 2) {
      float slope = shift->shape.size() == 1 ? shift->As<float>(n) : shift->As<float>(s.b, n);
      float distance = std::abs(i - j + (mode == 8 && s.b > 0 ? 0 : start));
      return factor * x - slope * (pse_type == 3 ? std::sqrt(distance) : distance);
    }
    i64 r = i - (longest_keys - 1024), b = s.b % shift->shape[0];
    float bias = shift->Load(r >= 0 ? shift->At(b, n, r, j) : shift->At(b, n, 0, j - r));
    return pse_type == 0 ? factor * x + bias : factor * (x + bias);
  }

  float Keep(const Sequence& s, i64 n, i64 i, i64 j) const {
    if (!drop) return 1;
    i64 p = heads * s.earlier_pairs + (n * s.queries + i) * s.keys + j;
    return (drop->As<uint8_t>(p / 8) >> p % 8 & 1) / float(keep_prob);
  }

  float* Lanes(const aclTensor& statistic, const Sequence& s, i64 n, i64 i) const {
    return &statistic.As<float>(0, 0, 0) + (heads * s.first_query + n * s.queries + i) * 8;
  }

  i64 KeyHead(i64 n) const { return n / (heads / key.shape[1]); }
  Shape Rows(i64 width) const { return {query.shape[0], heads, width}; }

  std::string Describe() const {
    return (mask ? " mode=" + std::to_string(mode) : " mode=none") +
           " sequences=" + std::to_string(sequences.size());
  }
};

void Write(const aclTensor& x, i64 first, i64 head, const std::vector<double>& rows) {
  for (i64 at = 0, width = x.shape[2]; at < i64(rows.size()); ++at) {
    x.Store(x.At(first + at / width, head, at % width), rows[at]);
  }
}

void Forward(const Call& c, const Sequence& s, i64 n, const aclTensor& maxima,
             const aclTensor& sums, const aclTensor& out) {
  Matrix q(c.query, s.first_query, s.queries, n), k(c.key, s.first_key, s.keys, c.KeyHead(n));
  Matrix v(c.value, s.first_key, s.keys, c.KeyHead(n));
  std::vector<float> scores(s.keys);
  for (i64 i = 0; i < s.queries; ++i) {
    float top = s.keys ? -FLT_MAX : 0;
    for (i64 j = 0; j < s.keys; ++j) {
      scores[j] = c.Score(s, n, i, j, Dot(q[i], k[j], q.width));
      if (scores[j] > top || std::isnan(scores[j])) top = scores[j];
    }
    double sum = 0;
    std::vector<double> row(v.width);
    for (i64 j = 0; j < s.keys; ++j) {
      float e = std::exp(scores[j] - top), weight = Round(e * c.Keep(s, n, i, j), c.query.type);
      sum += e;
      for (i64 w = 0; w < v.width; ++w) row[w] += double(weight) * v[j][w];
    }
    bool repaired = c.repair && top == -FLT_MAX;
    for (double& x : row) x = repaired || s.keys == 0 ? 0 : x / sum;
    Write(out, s.first_query + i, n, row);
    std::fill_n(c.Lanes(maxima, s, n, i), 8, top);
    std::fill_n(c.Lanes(sums, s, n, i), 8, repaired ? FLT_MAX : float(sum));
  }
}

struct Saved {
  aclTensor dy, maxima, sums, out, dq, dk, dv;
};

void Backward(const Call& c, const Sequence& s, i64 key_head, const Saved& t) {
  Matrix k(c.key, s.first_key, s.keys, key_head), v(c.value, s.first_key, s.keys, key_head);
  std::vector<double> dk(k.values.size()), dv(v.values.size());
  for (i64 n = 0; n < c.heads; ++n) {
    if (c.KeyHead(n) != key_head) continue;
    Matrix q(c.query, s.first_query, s.queries, n), dy(t.dy, s.first_query, s.queries, n);
    Matrix out(t.out, s.first_query, s.queries, n);
    std::vector<double> dq(q.values.size());
    for (i64 i = 0; i < s.queries; ++i) {
      float top = *c.Lanes(t.maxima, s, n, i), sum = c.Lanes(t.sums, s, n, i)[7];
      float delta = Dot(dy[i], out[i], v.width);
      for (i64 j = 0; j < s.keys; ++j) {
        float p = std::exp(c.Score(s, n, i, j, Dot(q[i], k[j], q.width)) - top) / sum;
        float keep = c.Keep(s, n, i, j);
        double used = Round(p * keep, c.query.type);
        double ds = c.scale * Round(p * (Dot(dy[i], v[j], v.width) * keep - delta), c.query.type);
        for (i64 w = 0; w < v.width; ++w) dv[j * v.width + w] += used * dy[i][w];
        for (i64 w = 0; w < q.width; ++w) {
          dq[i * q.width + w] += ds * k[j][w];
          dk[j * q.width + w] += ds * q[i][w];
        }
      }
    }
    Write(t.dq, s.first_query, n, dq);
  }
  Write(t.dk, s.first_key, key_head, dk);
  Write(t.dv, s.first_key, key_head, dv);
}

}  // namespace

extern "C" int aclnnFlashAttentionVarLenScoreV2GetWorkspaceSize(
    T query, T key, T value, T realShift, T dropMask, T /*paddingMask*/, T attenMask, I prefix,
    I actualSeqQLen, I actualSeqKvLen, I qStartIdx, I kvStartIdx, double scale, double keepProb,
    i64 preTokens, i64 nextTokens, i64 headNum, char* layout, i64 innerPrecise, i64 sparseMode,
    i64 pseType, T softmaxMaxOut, T softmaxSumOut, T softmaxOutOut, T attentionOut, u64* size,
    aclOpExecutor** executor) {
  return Plan("aclnnFlashAttentionVarLenScoreV2", size, executor, [&](std::string& log) {
    Call c(query, key, value, realShift, dropMask, attenMask,
           {prefix, actualSeqQLen, actualSeqKvLen, qStartIdx, kvStartIdx, scale, keepProb,
            preTokens, nextTokens, headNum, layout, innerPrecise, sparseMode, pseType});
    aclTensor maxima = Expect("softmaxMaxOut", softmaxMaxOut, F32, c.Rows(8));
    aclTensor sums = Expect("softmaxSumOut", softmaxSumOut, F32, c.Rows(8));
    aclTensor out = Expect("attentionOut", attentionOut, c.query.type, c.Rows(c.value.shape[2]));
    REQUIRE(!softmaxOutOut || Given("softmaxOutOut", softmaxOutOut).size() == 0);
    log += c.Describe();
    return aclOpExecutor{"", {maxima, sums, out}, [=] {
                           for (const Sequence& s : c.sequences) {
                             for (i64 n = 0; n < c.heads; ++n) Forward(c, s, n, maxima, sums, out);
                           }
                         }};
  });
}
SECOND_PHASE(aclnnFlashAttentionVarLenScoreV2)

extern "C" int aclnnFlashAttentionUnpaddingScoreGradV2GetWorkspaceSize(
    T query, T key, T value, T dy, T pseShift, T dropMask, T /*paddingMask*/, T attenMask,
    T softmaxMax, T softmaxSum, T /*softmaxIn*/, T attentionIn, I prefix, I actualSeqQLen,
    I actualSeqKvLen, I qStartIdx, I kvStartIdx, double scale, double keepProb, i64 preTokens,
    i64 nextTokens, i64 headNum, char* layout, i64 innerPrecise, i64 sparseMode, i64 pseType, T dq,
    T dk, T dv, T dpse, u64* size, aclOpExecutor** executor) {
  return Plan("aclnnFlashAttentionUnpaddingScoreGradV2", size, executor, [&](std::string& log) {
    Call c(query, key, value, pseShift, dropMask, attenMask,
           {prefix, actualSeqQLen, actualSeqKvLen, qStartIdx, kvStartIdx, scale, keepProb,
            preTokens, nextTokens, headNum, layout, innerPrecise, sparseMode, pseType});
    c.CheckBackward();
    REQUIRE(float(keepProb) == 1 || dropMask);
    if (float(keepProb) == 1) c.drop.reset();
    aclDataType type = c.query.type;
    Saved t{Expect("dy", dy, type, c.Rows(c.value.shape[2])),
            Expect("softmaxMax", softmaxMax, F32, c.Rows(8)),
            Expect("softmaxSum", softmaxSum, F32, c.Rows(8)),
            Expect("attentionIn", attentionIn, type, c.Rows(c.value.shape[2])),
            Expect("dq", dq, type, c.query.shape),
            Expect("dk", dk, type, c.key.shape),
            Expect("dv", dv, type, c.value.shape)};
    Given("dpse", dpse);
    log += c.Describe();
    return aclOpExecutor{"", {t.dq, t.dk, t.dv}, [=] {
                           for (const Sequence& s : c.sequences) {
                             for (i64 key_head = 0; key_head < c.key.shape[1]; ++key_head)
                               Backward(c, s, key_head, t);
                           }
                         }};
  });
}
SECOND_PHASE(aclnnFlashAttentionUnpaddingScoreGradV2)
