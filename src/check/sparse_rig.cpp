#include "check/sparse_rig.h"

#include <algorithm>
#include <cmath>

#include "sparse/condense.h"

namespace tare {

using csr::Aggregation;

SparseRig::SparseRig(std::shared_ptr<dev::Device> device, const Shape& shape)
    : Rig(std::move(device)), shape_(shape) {
  const int entries = 3 * shape.rows + 2 * shape.heavy;
  for (int entry = 0; entry < entries; ++entry) {
    const auto draw = [&](int salt, int end) {
      return static_cast<int>(mix_bits(3 * entry + salt) % end);
    };
    const int kind = entry < 2 * shape.heavy ? entry % 2 : 2;
    const int row = draw(0, shape.rows);
    rows_.push_back(kind == 0 ? shape.rows - 1 : row - (row % 5 == 2 ? 1 : 0));
    columns_.push_back(kind == 1 ? 1 : draw(1, shape.columns));
    values_.push_back(
        shape.has_values ? (columns_.back() % 2 == 0 ? 0.5F : -0.5F) * (1 + draw(2, 3)) : 1);
  }
  a_ = csr::from_coordinates(shape.rows, shape.columns, {rows_.data(), DType::kI32, entries},
                             {columns_.data(), DType::kI32, entries},
                             {values_.data(), DType::kF32, entries}, false);
  transpose_ = transpose_of(a_);
  if (shape.is_reordered) a_ = with_order(a_, order_by_shared_columns(a_, transpose_));
  plan_.emplace(this->device(), a_, shape.has_tiles);
  transposed_plan_.emplace(this->device(), transpose_);
}

SparseRig::Dense SparseRig::dense(DType dtype, int count, int width, std::vector<float> values) {
  Dense made{{values.begin(), values.end()},
             {nullptr, dtype, count, width, width % 8 == 0 ? width + 8 : width + 1}};
  made.values.resize(int64_t{count} * width);
  csr::with_feature_type(dtype, [&]<class T>(T) {
    std::vector<T> held(count * made.rows.stride, csr::from_sum<T>(NAN));
    for (size_t i = 0; i < values.size(); ++i) {
      held[i / width * made.rows.stride + i % width] = csr::from_sum<T>(values[i]);
    }
    made.rows.data = on_device(held);
  });
  return made;
}

SparseRig::Dense SparseRig::random(const std::string& name, int count, int width) {
  return dense(shape_.dtype, count, width, random_values(name, count, width, DType::kBF16));
}

SparseRig::Comparison SparseRig::compare(std::string what, const Dense& result) {
  Comparison comparison{std::move(what), {}, result.values};
  const Rows& rows = result.rows;
  csr::with_feature_type(rows.dtype, [&]<class T>(T) {
    const std::vector<T> held = from_device(rows.row<T>(0), rows.count * rows.stride);
    for (size_t i = 0; i < result.values.size(); ++i) {
      comparison.found.push_back(csr::to_sum(held[i / rows.width * rows.stride + i % rows.width]));
    }
  });
  return comparison;
}

SparseRig::Comparison SparseRig::aggregated(Aggregation how, Dense& x, Dense& out) {
  out = dense(shape_.dtype, shape_.rows, x.rows.width);
  std::vector<int> seen(shape_.rows);
  for (size_t entry = 0; entry < rows_.size(); ++entry) {
    const int count = ++seen[rows_[entry]];
    for (int i = 0; i < x.rows.width; ++i) {
      double& held = out(rows_[entry], i);
      const double term = values_[entry] * x(columns_[entry], i);
      if (how == Aggregation::kSum) held += term;
      if (how == Aggregation::kMean) held += (term - held) / count;
      if (how == Aggregation::kMax) held = count == 1 ? term : std::max(held, term);
    }
  }
  csr::aggregate(device(), *plan_, {.aggregation = how, .x = x.rows, .out = out.rows});
  return compare(how == Aggregation::kSum    ? "sums"
                 : how == Aggregation::kMean ? "means"
                                             : "maxima",
                 out);
}

SparseRig::Comparison SparseRig::sums_with_nan(int width) {
  std::vector<float> values = random_values("x", shape_.columns, width, DType::kBF16);
  values[0] = NAN;
  Dense x = dense(shape_.dtype, shape_.columns, width, values);
  Dense out;
  return aggregated(Aggregation::kSum, x, out);
}

SparseRig::Comparisons SparseRig::products(int width) {
  const auto entries = static_cast<int>(rows_.size());
  Dense x = random("x", shape_.columns, width);
  Dense y = random("y", shape_.rows, width);
  Dense out;
  Comparisons all;
  for (const auto how : {Aggregation::kSum, Aggregation::kMean, Aggregation::kMax}) {
    all.push_back(aggregated(how, x, out));
  }
  const auto each_term = [&](const auto& use) {
    for (int entry = 0; entry < entries; ++entry) {
      for (int i = 0; i < width; ++i) use(entry, rows_[entry], columns_[entry], i);
    }
  };

  Dense dots = dense(shape_.dtype, 1, entries);
  each_term(
      [&](int entry, int row, int column, int i) { dots(0, entry) += y(row, i) * x(column, i); });
  csr::sample_product(device(), *plan_, y.rows, x.rows, dots.rows.data);
  all.push_back(compare("sampled products", dots));
  if (shape_.dtype == DType::kBF16) return all;

  Dense ties = dense(shape_.dtype, shape_.rows, width);
  Dense of_x = dense(shape_.dtype, shape_.columns, width);
  each_term([&](int entry, int row, int column, int i) {
    ties(row, i) += values_[entry] * x(column, i) == out(row, i) ? 1 : 0;
  });
  each_term([&](int entry, int row, int column, int i) {
    if (values_[entry] * x(column, i) == out(row, i))
      of_x(column, i) += values_[entry] * y(row, i) / ties(row, i);
  });
  csr::max_backward(device(), *plan_, *transposed_plan_,
                    {{}, x.rows, out.rows, y.rows, ties.rows, of_x.rows});
  all.push_back(compare("the gradient of maxima", of_x));
  return all;
}

SparseRig::Comparisons SparseRig::attention(int heads, int key_size, int value_size) {
  const auto entries = static_cast<int>(rows_.size());
  const bool is_additive = key_size == 0;
  const int size = std::max(key_size, 1);
  const DType sums = csr::sum_type(shape_.dtype);
  Dense q = random("q", shape_.rows, heads * size);
  Dense k = random("k", shape_.columns, heads * size);
  Dense v = random("v", shape_.columns, heads * value_size);
  Dense of_out = random("gradient", shape_.rows, heads * value_size);
  Dense bias = dense(sums, entries, heads, random_values("bias", entries, heads));
  const auto like = [&](const Dense& other) {
    return dense(other.rows.dtype, other.rows.count, other.rows.width);
  };
  Dense out = like(of_out);
  Dense of_q = like(q);
  Dense of_k = like(k);
  Dense of_v = like(v);
  Dense of_bias = like(bias);
  const std::vector<int64_t> seed = {7};
  csr::AttentionInputs in{q.rows, k.rows,    v.rows, heads,      is_additive,
                          0.25,   bias.rows, 0.25F,  seed.data()};

  for (int head = 0; head < heads; ++head) {
    const auto each = [&](int features, const auto& use) {
      for (int entry = 0; entry < entries; ++entry) {
        for (int i = head * features; i < (head + 1) * features; ++i)
          use(entry, rows_[entry], columns_[entry], i);
      }
    };
    std::vector<double> weights(entries);
    std::vector<double> slopes(entries, 1);
    std::vector<double> of_weights(entries);
    std::vector<double> totals(shape_.rows);
    std::vector<double> means(shape_.rows);
    each(size, [&](int entry, int row, int column, int i) {
      weights[entry] +=
          is_additive ? q(row, i) + k(column, i) : in.factor * q(row, i) * k(column, i);
    });
    each(1, [&](int entry, int row, int, int) {
      const double score = weights[entry] + bias(entry, head);
      if (is_additive && score <= 0) slopes[entry] = in.factor;
      totals[row] += weights[entry] = std::exp(score * slopes[entry]);
    });
    each(1, [&](int entry, int row, int, int) { weights[entry] /= totals[row]; });
    each(value_size, [&](int entry, int row, int column, int i) {
      const auto kept = in.kept<double>(entry, head);
      out(row, i) += kept * weights[entry] * v(column, i);
      of_v(column, i) += kept * weights[entry] * of_out(row, i);
      of_weights[entry] += kept * of_out(row, i) * v(column, i);
    });
    // As in FlashAttention, the backward pass starts from the result as it was stored.
    for (int row = 0; row < shape_.rows; ++row) {
      for (int i = head * value_size; i < (head + 1) * value_size; ++i) {
        const double rounded = widen(narrow<BFloat16>(static_cast<float>(out(row, i))));
        means[row] += of_out(row, i) * (shape_.dtype == DType::kBF16 ? rounded : out(row, i));
      }
    }
    each(size, [&](int entry, int row, int column, int i) {
      const double gradient = of_bias(entry, head) =
          weights[entry] * (of_weights[entry] - means[row]) * slopes[entry];
      of_q(row, i) += gradient * (is_additive ? 1 : in.factor * k(column, i));
      of_k(column, i) += gradient * (is_additive ? 1 : in.factor * q(row, i));
    });
  }

  in.seed = on_device(seed);
  const csr::Attention call{in, out.rows, dense(sums, shape_.rows, 2 * heads).rows};
  csr::attend(device(), *plan_, call);
  csr::attend_backward(device(), *plan_, *transposed_plan_, call,
                       {of_out.rows, of_q.rows, of_k.rows, of_v.rows, of_bias.rows});
  return {compare("attention", out), compare("the gradient of q", of_q),
          compare("the gradient of k", of_k), compare("the gradient of v", of_v),
          compare("the gradient of the bias", of_bias)};
}

}  // namespace tare
