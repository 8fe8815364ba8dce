#include "codecs/prefix/header.h"

#include <algorithm>
#include <array>

#include "codecs/prefix/coded_head.h"
#include "core/numeric.h"

namespace tare::prefix {
namespace {

using archive::require;

// The numbers in a stream are indices into these.
constexpr std::array kFormats = {KvFormat::kExact, KvFormat::kFp8, KvFormat::kInt4, KvFormat::kPq};
constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16};

template <class T, size_t kSize>
uint8_t number_of(T value, const std::array<T, kSize>& table) {
  return std::ranges::find(table, value) - table.begin();
}

template <class T, size_t kSize>
T take_entry(FieldReader& in, const std::array<T, kSize>& table) {
  const size_t number = in.take<uint8_t>();
  require(number < kSize, "a layer has an unknown format or type");
  return table[number];
}

template <class Count, class List>
void put_list(const List& list, FieldWriter& out) {
  out.put<Count>(list.size());
  out.put_bytes(archive::bytes_in(std::as_bytes(std::span(list))));
}

template <class Count, class List>
void take_list(FieldReader& in, List& list) {
  const size_t count = in.take<Count>();
  const ConstBytes bytes = in.take(count * sizeof(typename List::value_type));
  list.resize(count);
  std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(list.data()));
}

Layer take_layer(FieldReader& in) {
  Layer layer{.format = take_entry(in, kFormats),
              .dtype = take_entry(in, kTypes),
              .heads = in.take<uint16_t>(),
              .head_size = in.take<uint16_t>()};
  take_list<uint16_t>(in, layer.frequencies);
  require(layer.heads > 0 && layer.head_size > 0 && layer.head_size <= 1024 &&
              (layer.frequencies.empty() || 2 * std::ssize(layer.frequencies) == layer.head_size),
          "a layer has an impossible shape");
  return layer;
}

StateShape take_state_shape(FieldReader& in) {
  StateShape state{.heads = in.take<uint16_t>(),
                   .rows = in.take<uint16_t>(),
                   .columns = in.take<uint16_t>(),
                   .window = in.take<uint16_t>(),
                   .channels = in.take<int32_t>()};
  require(std::min({state.heads, state.rows, state.columns, state.channels}) > 0 &&
              std::max(state.rows, state.columns) <= 1024 && state.window < kTokensInPage,
          "a recurrent layer has an impossible shape");
  return state;
}

}  // namespace

size_t Identity::state_bytes() const {
  size_t bytes = 0;
  for (const StateShape& state : states) bytes += state.bytes();
  return bytes;
}

bool Identity::is_exact() const {
  return std::ranges::all_of(layers,
                             [](const Layer& layer) { return layer.format == KvFormat::kExact; });
}

std::vector<uint8_t> write_header(const Header& header) {
  const std::vector<StateShape>& states = header.identity.states;
  size_t room = 64 + header.salt.size() + 4 * header.tokens.size() + 12 * states.size();
  for (const Layer& layer : header.identity.layers) room += 8 + 4 * layer.frequencies.size();
  std::vector<uint8_t> bytes(room);
  FieldWriter out{bytes.data()};
  out.put(header.identity.model);
  out.put(header.identity.codebooks);
  out.put<uint16_t>(header.identity.layers.size());
  for (const Layer& layer : header.identity.layers) {
    out.put(number_of(layer.format, kFormats));
    out.put(number_of(layer.dtype, kTypes));
    out.put<uint16_t>(layer.heads);
    out.put<uint16_t>(layer.head_size);
    put_list<uint16_t>(layer.frequencies, out);
  }
  out.put(header.profile);
  put_list<uint16_t>(header.salt, out);
  out.put<uint32_t>(header.first_page);
  put_list<uint32_t>(header.tokens, out);
  if (!states.empty()) out.put<uint16_t>(states.size());
  for (const auto& [heads, rows, columns, window, channels] : states) {
    for (const int size : {heads, rows, columns, window}) out.put<uint16_t>(size);
    out.put<int32_t>(channels);
  }
  bytes.resize(out.next - bytes.data());
  return bytes;
}

Header read_header(ConstBytes bytes) {
  FieldReader in(bytes);
  Header header{.identity = {.model = in.take<uint64_t>(), .codebooks = in.take<uint64_t>()}};
  for (int left = in.take<uint16_t>(); left > 0; --left) {
    header.identity.layers.push_back(take_layer(in));
  }
  require(!header.identity.layers.empty(), "it has no layers");
  header.profile = in.take<KvProfile>();
  require(header.profile <= KvProfile::kLow, "it has an unknown profile");
  take_list<uint16_t>(in, header.salt);
  const size_t first_page = in.take<uint32_t>();
  take_list<uint32_t>(in, header.tokens);
  require(header.tokens.size() % kTokensInPage == 0 &&
              first_page <= header.tokens.size() / kTokensInPage,
          "its tokens do not fill its pages");
  header.first_page = static_cast<int>(first_page);
  if (in.left() == 0) return header;
  for (int left = in.take<uint16_t>(); left > 0; --left) {
    header.identity.states.push_back(take_state_shape(in));
  }
  require(!header.identity.states.empty() && in.left() == 0,
          "bytes follow its header's last field");
  return header;
}

Extent run_at(const Header& header, int page) {
  const int most = page == 0 && !header.identity.is_exact() ? 1 : kPagesInRun;
  const int left = header.pages() - page;
  return {page, std::min(most, left), left > 0 && left <= most && !header.identity.states.empty()};
}

size_t Block::bytes() const {
  const size_t head = format() == KvFormat::kExact
                          ? size_t{kTokensInPage} * layer.head_size * bytes_of(layer.dtype)
                          : coded_head_bytes(format(), part, layer.head_size);
  return head * layer.heads * extent.pages;
}

Run::Run(const Identity& identity, Extent pages) : extent(pages) {
  size_t size = extent.has_states ? identity.state_bytes() : 0;
  for (const Layer& layer : identity.layers) {
    size += Block{layer, Part::kKeys, extent}.bytes() + Block{layer, Part::kValues, extent}.bytes();
  }
  bytes.resize(size);
}

}  // namespace tare::prefix
