#include "llm/runtime/step.h"

#include <algorithm>

#include "core/error.h"

namespace tare {
namespace {

constexpr size_t kArrayAlignment = 16;

}  // namespace

template <class T>
const T* Step::StagingBuffer::add(std::span<const T> array) {
  const size_t offset = host.size();
  const auto bytes = std::as_bytes(array);
  host.insert(host.end(), bytes.begin(), bytes.end());
  host.resize(round_up(host.size(), kArrayAlignment));
  return reinterpret_cast<const T*>(memory.as() + offset);
}

void Step::send(StagingBuffer& staging) {
  device_.upload_async(staging.memory.as(), staging.host);
  staging.host.clear();
}

std::optional<TextRules> TextRules::of(const TokenGraph& graph) {
  const auto* pool = graph.find<op::Pool>();
  if (pool == nullptr) return std::nullopt;
  const auto* padded = graph.find<op::Embed>([](const auto& op) { return op.padding_token >= 0; });
  return TextRules{pool->takes_instruction, padded != nullptr ? padded->padding_token : -1};
}

Step::Step(dev::Device& device, const KvStore& store, const Capacity& capacity, int vocabulary,
           std::optional<TextRules> rules)
    : TokenBatch(store),
      device_(device),
      capacity_(capacity),
      layout_(store.layout()),
      mask_words_(ceil_div(vocabulary, 32)),
      text_rules_(rules) {
  const size_t places = layout_.tables() + 2;
  const size_t bytes =
      capacity.tokens * (4 * sizeof(int32_t) + places * sizeof(TokenPosition) + sizeof(QueryTile) +
                         sizeof(SequenceSpan) + sizeof(RopePlace)) +
      capacity.outputs * (2 * sizeof(int32_t) + sizeof(SamplingParams) + sizeof(TextRows)) +
      14 * kArrayAlignment;
  arrays_.memory = device.allocate(static_cast<int64_t>(bytes));
}

void Step::upload(std::span<const Segment> segments, const SampledToken* sampled) {
  ids_.clear();
  tiles_.clear();
  spans_.clear();
  output_rows_.clear();
  rope_places_.clear();
  size = {};
  for (const Segment& segment : segments) {
    const int count = static_cast<int>(segment.tokens.size());
    if (!segment.is_prompt && size.prefill_rows > 0) fail("a step's prompts must come last");
    const int64_t blocks = std::ssize(segment.pages) / layout_.tables();
    const int outputs = static_cast<int>(segment.sampling.size()) + segment.hidden_states;
    if (outputs > count || blocks * kPageTokens < segment.position + count ||
        std::ssize(segment.copies) != (capacity_.copies > 0 ? blocks : 0)) {
      fail("a segment has more outputs than tokens, or too few pages");
    }
    ids_.insert(ids_.end(), segment.tokens.begin(), segment.tokens.end());
    for (int i = 0; segment.is_prompt && i < count; i += tiles_.back().count) {
      tiles_.push_back({size.rows + i,
                        query_tile_length(segment.position + i, count - i, capacity_.copies > 0)});
    }
    if (kv.states().slot_bytes() > 0 && count > 0)
      add_span(segment, static_cast<int>(&segment - segments.data()));
    add_rope_places(segment);
    size.rows += count;
    size.prefill_rows += segment.is_prompt ? count : 0;
    for (int back = outputs; back > 0; --back) {
      output_rows_.push_back(size.rows - back);
    }
  }
  tile_count = static_cast<int>(tiles_.size());
  span_count = static_cast<int>(spans_.size());
  size.outputs = static_cast<int>(output_rows_.size());
  if (size.rows > capacity_.tokens || size.outputs > capacity_.outputs) {
    fail("a step of {} tokens and {} outputs exceeds the capacity of {} and {}", size.rows,
         size.outputs, capacity_.tokens, capacity_.outputs);
  }
  upload_tables(segments);
  upload_images(segments);
  samples = !sampling_.empty();
  if (samples && sampling_.size() != output_rows_.size()) {
    fail("a step ends in tokens or in hidden states, not in both");
  }
  ids = arrays_.add<int32_t>(ids_);
  places = arrays_.add<TokenPosition>(places_);
  copy_places = arrays_.add<TokenPosition>(copy_places_);
  tiles = arrays_.add<QueryTile>(tiles_);
  spans = arrays_.add<SequenceSpan>(spans_);
  output_rows = arrays_.add<int32_t>(output_rows_);
  sampling = arrays_.add<SamplingParams>(sampling_);
  rope_places = arrays_.add<RopePlace>(rope_places_);
  if (text_rules_) {
    add_texts(segments, *text_rules_);
  } else {
    std::vector<int32_t> all(size.rows);
    std::ranges::transform(std::span(places_).first(all.size()), all.begin(),
                           &TokenPosition::position);
    positions = arrays_.add<int32_t>(all);
  }
  add_adapters(segments);
  send(arrays_);
  if (std::ranges::any_of(ids_, [](int32_t id) { return id < 0; })) {
    kernels::feed_back(device_, {arrays_.memory.as<int32_t>(), ids_.size()},
                       sampled);  // The ids come first.
  }
}

void Step::add_texts(std::span<const Segment> segments, const TextRules& rules) {
  std::vector<int32_t> all_positions;
  std::vector<int32_t> all_types;
  std::vector<TokenPosition> ends;
  std::vector<TextRows> all_texts;
  for (const Segment& segment : segments) {
    if (segment.position != 0 || segment.hidden_states != 1) fail("only whole texts can be pooled");
    const auto count = static_cast<int>(segment.tokens.size());
    const auto first = static_cast<int>(ends.size());
    const auto [instruction, pair_start] = segment.parts;
    all_texts.push_back(
        {first, count, rules.takes_instruction ? 0 : std::min(instruction, count - 1)});
    ends.insert(ends.end(), count, places_[first + count - 1]);
    for (int i = 0, position = rules.padding_token; i < count; ++i) {
      all_positions.push_back(segment.tokens[i] == rules.padding_token ? rules.padding_token
                                                                       : ++position);
      all_types.push_back(pair_start > 0 && i >= pair_start ? 1 : 0);
    }
  }
  positions = arrays_.add<int32_t>(all_positions);
  types = arrays_.add<int32_t>(all_types);
  last_places = arrays_.add<TokenPosition>(ends);
  texts = arrays_.add<TextRows>(all_texts);
}

void Step::add_rope_places(const Segment& segment) {
  auto image = segment.images.begin();
  int saved = 0;  // An image takes only as many positions as its longer side has tokens.
  for (int at = segment.position; at < segment.position + std::ssize(segment.tokens); ++at) {
    for (; image != segment.images.end() && image->end() <= at; ++image) {
      saved += image->rows * image->columns - std::max(image->rows, image->columns);
    }
    if (image == segment.images.end() || at < image->first) {
      rope_places_.push_back({at - saved, at - saved, at - saved});
      continue;
    }
    const int start = image->first - saved;
    const auto [row, column] = std::div(at - image->first, image->columns);
    rope_places_.push_back({start, start + row, start + column});
  }
}

void Step::upload_images(std::span<const Segment> segments) {
  image_runs_.clear();
  for (int first_row = 0; const Segment& segment : segments) {
    const int end = segment.position + static_cast<int>(segment.tokens.size());
    for (const PlacedImage& image : images_between(segment.images, segment.position, end)) {
      const int from = std::max(image.first, segment.position);
      const int count = std::min(image.end(), end) - from;
      const int row = first_row + from - segment.position;
      const int64_t width = std::ssize(*image.features) / (image.end() - image.first);
      if (features_.bytes() == 0) features_ = device_.allocate(4 * width * capacity_.tokens);
      float* to = features_.as<float>() + row * width;
      const auto own =
          std::span(*image.features).subspan((from - image.first) * width, count * width);
      device_.upload(to, std::as_bytes(own));
      image_runs_.push_back(
          {row, image.end(), {to, DType::kF32, count, static_cast<int>(width), width}});
      std::fill_n(&ids_[row], count, image.stand_in);
    }
    first_row += end - segment.position;
  }
  image_runs = image_runs_;
}

void Step::add_adapters(std::span<const Segment> segments) {
  adapters = output_adapters = nullptr;
  if (std::ranges::all_of(segments, [](const Segment& each) { return each.adapter < 0; })) return;
  std::vector<int32_t> of_rows;
  for (const Segment& segment : segments)
    of_rows.insert(of_rows.end(), segment.tokens.size(), segment.adapter);
  std::vector<int32_t> of_outputs(output_rows_.size());
  std::ranges::transform(output_rows_, of_outputs.begin(), [&](int row) { return of_rows[row]; });
  adapters = arrays_.add<int32_t>(of_rows);
  output_adapters = arrays_.add<int32_t>(of_outputs);
}

void Step::add_span(const Segment& segment, int index) {
  const StateUse& use = segment.state;
  const int slot = use.slot < 0 ? index : use.slot;
  const int end = segment.position + static_cast<int>(segment.tokens.size());
  const SequenceSpan& span = spans_.emplace_back(
      SequenceSpan{size.rows, segment.position - use.behind, segment.position, end - use.tentative,
                   end, use.source < 0 ? slot : use.source, slot, use.snapshot, use.snapshot_at});
  if (std::max({slot, use.source, use.snapshot}) >= capacity_.states ||
      std::max(use.behind, use.tentative) > kMaxTentative || span.keep < span.start) {
    fail("a segment has no slot for its state, or too many tentative tokens");
  }
}

const int32_t* Step::add_table(const Segment& segment, int table) {
  const size_t tables = layout_.tables();
  if (tables == 1 && layout_.window_tables == 0) return tables_.add(segment.pages);
  const int first =
      table < layout_.full_tables ? 0 : layout_.window_start(segment.position / kPageTokens);
  table_.clear();
  for (size_t at = first * tables + table; at < segment.pages.size(); at += tables) {
    table_.push_back(segment.pages[at]);
  }
  return tables_.add<int32_t>(table_) - first;
}

void Step::upload_tables(std::span<const Segment> segments) {
  size_t bytes = 0;
  for (const Segment& segment : segments) {
    bytes += segment.pages.size_bytes() + segment.copies.size_bytes() +
             (layout_.tables() + 1) * kArrayAlignment;
    for (const SamplingParams& params : segment.sampling) {
      bytes += params.adjustment_count * sizeof(Adjustment) + 2 * kArrayAlignment;
      bytes += params.mask != nullptr ? mask_words_ * sizeof(uint32_t) : 0;
    }
  }
  if (static_cast<int64_t>(bytes) > tables_.memory.bytes()) {
    tables_.memory = device_.allocate(static_cast<int64_t>(2 * bytes));
  }
  places_.clear();
  copy_places_.clear();
  sampling_.clear();
  for (int table = 0; table < layout_.tables(); ++table) {
    for (const Segment& segment : segments) {
      const int32_t* pages = add_table(segment, table);
      for (int i = 0; i < std::ssize(segment.tokens); ++i) {
        places_.push_back({pages, segment.position + i, segment.rope_length});
      }
    }
  }
  for (const Segment& segment : segments) {
    const int32_t* copies = tables_.add(segment.copies);
    for (int i = 0; !segment.copies.empty() && i < std::ssize(segment.tokens); ++i) {
      copy_places_.push_back({copies, segment.position + i});
    }
    for (SamplingParams params : segment.sampling) {
      params.adjustments = tables_.add(std::span(params.adjustments, params.adjustment_count));
      if (params.mask != nullptr) params.mask = tables_.add(std::span(params.mask, mask_words_));
      sampling_.push_back(params);
    }
  }
  send(tables_);
}

}  // namespace tare
