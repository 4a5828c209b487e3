// aclnnGroupedMatmulFinalizeRouting and aclnnQuantBatchMatmulInplaceAdd.

#include <algorithm>
#include <atomic>
#include <random>

#include "cann.h"

namespace {

struct Grouped {
  aclTensor x, w, scale, bias, pertoken, counts, shared, logit, row_index, y;
  float shared_weight;
  i64 shared_offset;
};

// The device multiplies int4 by int4, and rounds each half's scaled product to float16.
void AddRow(const Grouped& t, i64 i, i64 expert) {
  i64 k = t.x.shape[1], n = t.y.shape[1], target = t.row_index.As<i64>(i);
  if (target < 0 || target >= t.y.shape[0]) return Violation("a stray write");
  std::vector<int> high(n), low(n);
  for (i64 step = 0; step < k; ++step) {
    int x = t.x.As<int8_t>(i, step), hi = x >> 4, lo = (x & 15) - 8;
    const uint32_t* words = &t.w.As<uint32_t>(expert, step, 0);
    for (i64 j = 0; j < n; ++j) {
      int weight = int((words[j >> 3] >> 4 * (j & 7) & 15) ^ 8) - 8;
      high[j] += hi * weight, low[j] += lo * weight;
    }
  }
  for (i64 j = 0; j < n; ++j) {
    float scale = t.scale.As<float>(expert, 0, j);  // the low half of the word
    float h = 16 * Round(high[j] * scale, F16) + Round(low[j] * scale, F16);
    h += t.bias.As<float>(expert, j);
    t.y.As<float>(target, j) += h * t.pertoken.As<float>(i) * t.logit.As<float>(i);
  }
}

void FinalizeRouting(const Grouped& t) {
  for (i64 r = 0; r < t.y.shape[0]; ++r) {
    i64 s = r - t.shared_offset;
    for (i64 j = 0; j < t.y.shape[1]; ++j) {
      bool covered = s >= 0 && s < t.shared.shape[0];
      t.y.As<float>(r, j) = covered ? t.shared_weight * t.shared.Load(t.shared.At(s, j)) : 0;
    }
  }
  std::vector<std::pair<i64, i64>> rows;
  for (i64 expert = 0; expert < t.counts.shape[0]; ++expert) {
    for (i64 left = t.counts.As<i64>(expert); left > 0; --left) {
      if (i64(rows.size()) == t.x.shape[0]) return Violation("more rows than x has");
      rows.emplace_back(rows.size(), expert);
    }
  }
  static std::atomic<unsigned> runs;
  std::shuffle(rows.begin(), rows.end(), std::minstd_rand(++runs));  // the order is unspecified
  for (auto [i, expert] : rows) AddRow(t, i, expert);
  std::memset(t.x.At(0, 0), 0x55, t.x.size());  // the device splits x in place
}

void InplaceAdd(const aclTensor& x1, const aclTensor& x2, const aclTensor& s1, const aclTensor& s2,
                const aclTensor& y) {
  auto decoded = [](const aclTensor& x, const aclTensor& scales) {
    std::vector<double> columns;
    for (i64 column = 0; column < x.shape[1]; ++column) {
      for (i64 t = 0; t < x.shape[0]; ++t) {
        int code = scales.As<uint8_t>(t / 64, column, t / 32 % 2);
        columns.push_back(code == 255 ? NAN
                                      : std::ldexp(double(x.Load(x.At(t, column))), code - 127));
      }
    }
    return columns;
  };
  std::vector<double> left = decoded(x1, s1), right = decoded(x2, s2);
  i64 k = x1.shape[0];
  for (i64 a = 0; a < y.shape[0]; ++a) {
    for (i64 b = 0; b < y.shape[1]; ++b) {
      for (i64 first = 0; first < k; first += 32) {
        double block = 0;
        for (i64 t = first; t < std::min(first + 32, k); ++t) {
          block += left[a * k + t] * right[b * k + t];
        }
        y.As<float>(a, b) += float(block);
      }
    }
  }
}

}  // namespace

extern "C" int aclnnGroupedMatmulFinalizeRoutingGetWorkspaceSize(
    T x, aclTensor* w, T scale, T bias, T pertokenScale, T groupList, T sharedInput, T logit,
    T rowIndex, i64 dtype, float sharedInputWeight, i64 sharedInputOffset, bool transposeX,
    bool transposeW, i64 groupListType, aclTensor* y, u64* size, aclOpExecutor** executor) {
  return Plan("aclnnGroupedMatmulFinalizeRouting", size, executor, [&](std::string&) {
    REQUIRE(Given("x", x).shape.size() == 2 && Given("w", w).shape.size() == 3);
    REQUIRE(Given("y", y).shape.size() == 2 && Given("sharedInput", sharedInput).size() > 0);
    i64 m = x->shape[0], k = x->shape[1], e = w->shape[0], n = 8 * w->shape[2];
    i64 rows = y->shape[0], shared_rows = sharedInput->shape.at(0);
    REQUIRE(m >= 1 && m <= 131072 && e >= 1 && e <= 256 && rows >= 1 && rows <= m);
    REQUIRE(k % 64 == 0 && k > 128 && k <= 18432 && n > 64);
    REQUIRE(sharedInputOffset >= 0 && sharedInputOffset + shared_rows <= rows);
    REQUIRE(dtype == 0 && !transposeX && !transposeW && groupListType == 1);
    Grouped t{Expect("x", x, INT8, {m, k}),
              Expect("w", w, INT32, {e, k, n / 8}),
              Expect("scale", scale, INT64, {e, 1, n}),
              Expect("bias", bias, F32, {e, n}),
              Expect("pertokenScale", pertokenScale, F32, {m}),
              Expect("groupList", groupList, INT64, {e}),
              Expect("sharedInput", sharedInput, BF16, {shared_rows, n}),
              Expect("logit", logit, F32, {m}),
              Expect("rowIndex", rowIndex, INT64, {m}),
              Expect("y", y, F32, {rows, n}),
              sharedInputWeight,
              sharedInputOffset};
    return aclOpExecutor{"", {}, [=] { FinalizeRouting(t); }};
  });
}
SECOND_PHASE(aclnnGroupedMatmulFinalizeRouting)

extern "C" int aclnnQuantBatchMatmulInplaceAddGetWorkspaceSize(T x1, T x2, T x1Scale, T x2Scale,
                                                               aclTensor* yRef, bool transposeX1,
                                                               bool transposeX2, i64 groupSize,
                                                               u64* size,
                                                               aclOpExecutor** executor) {
  return Plan("aclnnQuantBatchMatmulInplaceAdd", size, executor, [&](std::string&) {
    aclTensor left = Given("x1", x1), right = Given("x2", x2);
    for (const aclTensor& x : {left, right}) {
      REQUIRE(x.shape.size() == 2 && (x.type == E4M3 || x.type == E5M2));
    }
    i64 k = left.shape[0], m = left.shape[1], n = right.shape[1], pairs = (k + 63) / 64;
    i64 gK = groupSize & 0xFFFF, gN = groupSize >> 16 & 0xFFFF, gM = groupSize >> 32 & 0xFFFF;
    REQUIRE(k > 0 && right.shape[0] == k && transposeX1 && !transposeX2);
    REQUIRE(gM <= 1 && gN <= 1 && (gK == 32 || (gK == 0 && k % 64 == 0)));
    aclTensor s1 = Expect("x1Scale", x1Scale, E8M0, {pairs, m, 2});
    aclTensor s2 = Expect("x2Scale", x2Scale, E8M0, {pairs, n, 2});
    aclTensor y = Expect("yRef", yRef, F32, {m, n});
    return aclOpExecutor{"", {}, [=] { InplaceAdd(left, right, s1, s2, y); }};
  });
}
SECOND_PHASE(aclnnQuantBatchMatmulInplaceAdd)
