// A message is four planes of the archive's coder: what each row does; the exponent of the step of
// each row that has codes; and the low and the high bytes of those codes, which count steps.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "codecs/archive/plane.h"
#include "tare/partition.h"

namespace tare {
namespace {

enum RowKind : uint8_t { kSame, kZeros, kNans, kChanges, kValues };

using Plane = std::vector<uint8_t>;

/// Adding this leaves a small float's nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23F;

float step_of(uint8_t exponent) { return std::bit_cast<float>(uint32_t{exponent} << 23); }

/// The bits of the largest magnitude, which order as the magnitudes do, with NaNs above them all.
int32_t largest_bits(int count, const auto& value_at) {
  int32_t largest = 0;
  for (int i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<int32_t>(value_at(i)) & INT32_MAX);
  return largest;
}

}  // namespace

struct ChangeCoder::State {
  int64_t rows;
  int width;
  double error;
  std::vector<float> last;  ///< What the decoder has.
  archive::PlaneCoder coder;

  void check(const DenseRows& given) const {
    if (given.dtype != DType::kF32 || given.count != rows || given.width != width) {
      fail("the rows are {} [{}, {}]; expected F32 [{}, {}]", name_of(given.dtype), given.count,
           given.width, rows, width);
    }
  }

  /// Brings `last` up to date, on both sides alike.
  void apply(const std::array<Plane, 4>& planes) {
    const auto& [kinds, exponents, lows, highs] = planes;
    for (int64_t row = 0, coded = 0; row < rows; ++row) {
      float* own = &last[row * width];
      if (kinds[row] != kSame && kinds[row] != kChanges)
        std::fill_n(own, width, kinds[row] == kNans ? NAN : 0);
      if (kinds[row] < kChanges) continue;
      const float step = step_of(exponents[coded]);
      const uint8_t* low = &lows[coded * width];
      const uint8_t* high = &highs[coded++ * width];
      for (int i = 0, count = width; i < count; ++i) {
        const int zigzag = low[i] | high[i] << 8;
        own[i] = std::clamp(own[i] + static_cast<float>(zigzag >> 1 ^ -(zigzag & 1)) * step,
                            -FLT_MAX, FLT_MAX);
      }
    }
  }
};

ChangeCoder::ChangeCoder(int64_t rows, int width, double error) {
  if (!(error >= 1e-4 && error <= 1)) fail("error is {}; expected 0.0001 to 1", error);
  if (rows < 0 || rows > INT32_MAX || width < 1)
    fail("cannot send {} rows of {} channels", rows, width);
  state_ = std::make_unique<State>(rows, width, error, std::vector<float>(rows * width));
}

ChangeCoder::~ChangeCoder() = default;

std::vector<uint8_t> ChangeCoder::encode(const DenseRows& rows) {
  state_->check(rows);
  const int width = state_->width;
  std::array<Plane, 4> planes;
  auto& [kinds, exponents, lows, highs] = planes;
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* now = static_cast<const float*>(rows.data) + row * rows.stride;
    const float* before = &state_->last[row * width];
    const auto largest = std::bit_cast<float>(largest_bits(width, [&](int i) { return now[i]; }));
    const auto change =
        std::bit_cast<float>(largest_bits(width, [&](int i) { return now[i] - before[i]; }));
    const double bound = (state_->error - 4 * FLT_EPSILON) * largest;
    kinds.push_back(!std::isfinite(largest) ? kNans
                    : change <= bound       ? kSame
                    : largest == 0          ? kZeros
                    : change < largest      ? kChanges
                                            : kValues);
    if (kinds.back() < kChanges) continue;
    exponents.push_back(std::clamp(std::ilogb(2 * bound) + 127, 1, 253));
    const float inverse = 1 / step_of(exponents.back());
    const bool is_change = kinds.back() == kChanges;
    lows.resize(lows.size() + width);
    highs.resize(lows.size());
    uint8_t* low = &lows[lows.size() - width];
    uint8_t* high = &highs[lows.size() - width];
    for (int i = 0; i < width; ++i) {
      const auto code = static_cast<int16_t>(
          std::bit_cast<int32_t>((now[i] - (is_change ? before[i] : 0)) * inverse + kRounder));
      const int zigzag = 2 * code ^ code >> 15;
      low[i] = static_cast<uint8_t>(zigzag);
      high[i] = static_cast<uint8_t>(zigzag >> 8);
    }
  }
  state_->apply(planes);

  std::vector<uint8_t> message;
  for (const Plane& plane : planes) {
    for (size_t first = 0; first < plane.size(); first += archive::kChunkBytes) {
      const auto part =
          std::span(plane).subspan(first, std::min(archive::kChunkBytes, plane.size() - first));
      const size_t used = message.size();
      message.resize(used + part.size() + 16);
      archive::FieldWriter out{&message[used]};
      state_->coder.encode(part, archive::Content::kNumbers, out);
      message.resize(out.next - message.data());
    }
  }
  return message;
}

void ChangeCoder::decode(std::span<const uint8_t> message, const DenseRows& rows) {
  state_->check(rows);
  archive::FieldReader in(message);
  const auto read = [&](size_t count) {
    Plane plane(count);
    for (size_t first = 0; first < count; first += archive::kChunkBytes) {
      const auto part =
          std::span(plane).subspan(first, std::min(archive::kChunkBytes, count - first));
      std::memmove(part.data(), state_->coder.decode(in, part), part.size());
    }
    return plane;
  };
  Plane kinds = read(rows.count);
  const size_t coded = std::ranges::count_if(kinds, [](uint8_t kind) { return kind >= kChanges; });
  const std::array planes = {std::move(kinds), read(coded), read(coded * rows.width),
                             read(coded * rows.width)};
  archive::require(in.left() == 0, "the message is longer than its rows");
  state_->apply(planes);
  for (int64_t row = 0; row < rows.count; ++row) {
    std::copy_n(&state_->last[row * rows.width], rows.width,
                static_cast<float*>(rows.data) + row * rows.stride);
  }
}

}  // namespace tare
