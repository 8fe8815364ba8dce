// What a KV stream says of itself, and the runs of pages that follow from that.
// docs/formats/prefix.md specifies the bytes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "codecs/archive/bytes.h"
#include "codecs/kv/code.h"
#include "tare/dtype.h"
#include "tare/kv_profile.h"

namespace tare::prefix {

using archive::Bytes;
using archive::ConstBytes;
using archive::FieldReader;
using archive::FieldWriter;
using kv::Part;

constexpr int kTokensInPage = 32;
/// Long enough that what a lossy frame stores for each channel costs little.
constexpr int kPagesInRun = 8;

struct Layer {
  KvFormat format = KvFormat::kExact;
  DType dtype = DType::kBF16;
  int heads = 0;
  int head_size = 0;
  /// By which its keys were rotated: none, or one for each two elements of a head.
  std::vector<float> frequencies = {};

  bool operator==(const Layer&) const = default;
  [[nodiscard]] int channels() const { return heads * head_size; }
};

/// A recurrent layer's state, in F32: a matrix for each head, and then its convolution's window.
struct StateShape {
  int heads = 0;
  int rows = 0;
  int columns = 0;
  int window = 0;  ///< In tokens.
  int channels = 0;

  bool operator==(const StateShape&) const = default;
  [[nodiscard]] size_t bytes() const {
    return size_t{4} * heads * rows * columns + size_t{4} * window * channels;
  }
};

/// Two engines can use each other's keys and values if this is equal.
struct Identity {
  uint64_t model = 0;      ///< A digest of its weights and configuration.
  uint64_t codebooks = 0;  ///< And one of those, if the cache has any.
  std::vector<Layer> layers;
  std::vector<StateShape> states = {};

  [[nodiscard]] bool is_exact() const;
  [[nodiscard]] size_t state_bytes() const;
};

struct Header {
  Identity identity;
  KvProfile profile = KvProfile::kRaw;
  std::string salt;
  int first_page = 0;           ///< The stream leaves out those before it.
  std::vector<int32_t> tokens;  ///< Whole pages, from the prompt's start.

  [[nodiscard]] int pages() const { return static_cast<int>(tokens.size() / kTokensInPage); }
};

std::vector<uint8_t> write_header(const Header& header);
/// Throws archive::Malformed.
Header read_header(ConstBytes bytes);

/// Consecutive pages.
struct Extent {
  int first = 0;
  int pages = 0;
  bool has_states = false;  ///< Whether the recurrent states at their end come with them.

  [[nodiscard]] int end() const { return first + pages; }
};

/// The run that begins at a page. It is empty at the end of the stream.
Extent run_at(const Header& header, int page);

/// One layer's keys, or its values, in a run.
struct Block {
  const Layer& layer;
  Part part;
  Extent extent;

  /// Every cache keeps a sequence's first page exact.
  [[nodiscard]] KvFormat format() const {
    return extent.first == 0 ? KvFormat::kExact : layer.format;
  }
  /// In the plain form, which is the same for every device: pages, each head by head. An exact
  /// head is [element][token].
  [[nodiscard]] size_t bytes() const;
};

/// The blocks of a run in the plain form: for each layer its keys, and then its values.
/// Any states follow those.
struct Run {
  Run(const Identity& identity, Extent pages);

  Extent extent;
  std::vector<uint8_t> bytes;
};

}  // namespace tare::prefix
