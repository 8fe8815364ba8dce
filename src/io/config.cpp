#include "io/config.h"

#include <bit>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "core/hash.h"

namespace tare {
namespace {

using Json = nlohmann::json;

/// The length of the word that `text` begins with, if Python writes it for a number and JSON lacks
/// it.
size_t python_word_size(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

/// Puts Python's words in quotes, and refuses nesting deep enough to exhaust the stack.
std::string to_plain_json(std::string_view text, std::string_view origin) {
  std::string plain;
  plain.reserve(text.size());
  int depth = 0;
  bool in_string = false;
  while (!text.empty()) {
    const char next = text.front();
    if (const size_t size = in_string ? 0 : python_word_size(text)) {
      plain += quote(text.substr(0, size));
      text.remove_prefix(size);
      continue;
    }
    if (next == '"') in_string = !in_string;
    if (!in_string && (next == '[' || next == '{')) ++depth;
    if (!in_string && (next == ']' || next == '}')) --depth;
    if (depth > Config::kMaxDepth) {
      fail("{} is nested more than {} levels deep", origin, Config::kMaxDepth);
    }
    const std::string_view piece = text.substr(0, next == '\\' ? 2 : 1);
    plain += piece;
    text.remove_prefix(piece.size());
  }
  return plain;
}

bool is_within(const Json& value, Range<double> range) {
  return value.is_number() && value.get<double>() >= range.lowest &&
         value.get<double>() <= range.highest;
}

/// 4096.0 counts as a whole number.
bool is_whole_within(const Json& value, Range<int> range) {
  return is_within(value, {1.0 * range.lowest, 1.0 * range.highest}) &&
         std::trunc(value.get<double>()) == value.get<double>();
}

std::string describe(const Json* value) {
  if (value == nullptr) return "missing";
  if (value->is_string()) return quote(value->get_ref<const std::string&>());
  if (value->is_array()) return fmt::format("a list of {}", value->size());
  return value->is_object() ? "an object" : value->dump();
}

void append_canonical(const nlohmann::json& value, bool (*ignores)(std::string_view key),
                      std::string& text) {
  const auto append_string = [&](const std::string& string) {
    text += fmt::format("s{}:{}", string.size(), string);
  };
  if (value.is_structured()) {
    text += value.is_object() ? '{' : '[';
    for (const auto& item : value.items()) {
      if (value.is_object() && ignores(item.key())) continue;
      if (value.is_object()) append_string(item.key());
      append_canonical(item.value(), ignores, text);
    }
    text += value.is_object() ? '}' : ']';
  } else if (value.is_number()) {
    text += fmt::format("n{:016x}", std::bit_cast<uint64_t>(value.get<double>()));
  } else if (value.is_string()) {
    append_string(value.get_ref<const std::string&>());
  } else {
    text += value.dump();
  }
}

std::shared_ptr<const Json> parse_json(std::string_view text, const std::string& origin) {
  refuse_lfs_pointer(text, origin);
  try {
    return std::make_shared<Json>(Json::parse(to_plain_json(text, origin)));
  } catch (const Json::exception& error) {
    fail("{} is not JSON in UTF-8: {}", origin, describe_json_error(error));
  }
}

std::string read_bounded(const std::filesystem::path& file, int64_t max_bytes) {
  const InputFile input(file);
  if (input.size() > max_bytes) {
    fail("{} has {} bytes, and the limit is {}", file.string(), input.size(), max_bytes);
  }
  return input.read_string(0, input.size());
}

}  // namespace

Config Config::parse(std::string_view text, std::string origin) {
  Object object = parse_json(text, origin);
  if (!object->is_object()) fail("{} holds {}, not a JSON object", origin, describe(object.get()));
  return {std::move(object), std::move(origin), ""};
}

Config Config::read(const std::filesystem::path& file, int64_t max_bytes) {
  return parse(read_bounded(file, max_bytes), file.string());
}

std::vector<Config> Config::read_list(const std::filesystem::path& file) {
  const Object list = parse_json(read_bounded(file, kMaxBytes), file.string());
  if (!list->is_array() ||
      !std::all_of(list->begin(), list->end(), std::mem_fn(&Json::is_object))) {
    fail("{} holds {}, not a list of JSON objects", file.string(), describe(list.get()));
  }
  std::vector<Config> items;
  for (const Json& item : *list) items.push_back({Object(list, &item), file.string(), ""});
  return items;
}

bool Config::equals(std::string_view key, std::string_view json) const {
  return has(key) && *value_of(key) == Json::parse(json);
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

bool Config::empty() const { return object_->empty(); }

Config Config::child(std::string_view key) const {
  const Json* value = value_of(key);
  if (value != nullptr && !value->is_object()) refuse(key, "it must be an object");
  return {value != nullptr ? Object(object_, value) : std::make_shared<Json>(Json::object()),
          origin_, fmt::format("{}{}.", parents_, key)};
}

Config Config::with_defaults(const Config& defaults) const {
  auto merged = std::make_shared<Json>(*defaults.object_);
  merged->update(*object_);
  return {std::move(merged), origin_, empty() ? defaults.parents_ : parents_};
}

Config Config::with_flag(std::string_view key, bool value) const {
  auto changed = std::make_shared<Json>(*object_);
  (*changed)[key] = value;
  return {std::move(changed), origin_, parents_};
}

std::optional<bool> Config::find_flag(std::string_view key) const {
  const Json* value = value_of(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) refuse(key, "it must be true or false");
  return value->get<bool>();
}

std::optional<int> Config::find_integer(std::string_view key, Range<int> range) const {
  const Json* value = value_of(key);
  if (value == nullptr) return std::nullopt;
  if (!is_whole_within(*value, range)) {
    refuse(key,
           fmt::format("it must be a whole number from {} to {}", range.lowest, range.highest));
  }
  return value->get<int>();
}

std::optional<double> Config::find_number(std::string_view key, Range<double> range) const {
  const Json* value = value_of(key);
  if (value == nullptr) return std::nullopt;
  if (!is_within(*value, range)) {
    refuse(key, fmt::format("it must be a number from {:g} to {:g}", range.lowest, range.highest));
  }
  return value->get<double>();
}

std::optional<std::string> Config::find_text(std::string_view key) const {
  const Json* value = value_of(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) refuse(key, "it must be a string");
  return value->get<std::string>();
}

std::vector<int> Config::integers(std::string_view key) const {
  using Limits = std::numeric_limits<int>;
  std::vector<int> integers;
  for (const Json* item : items_of(key)) {
    if (!is_whole_within(*item, {Limits::min(), Limits::max()})) {
      refuse(key, "it must be a whole number or a list of them");
    }
    integers.push_back(item->get<int>());
  }
  return integers;
}

std::vector<double> Config::numbers(std::string_view key, Range<double> range) const {
  std::vector<double> numbers;
  for (const Json* item : items_of(key)) {
    if (!is_within(*item, range)) {
      refuse(key,
             fmt::format("it must list numbers from {:g} to {:g}", range.lowest, range.highest));
    }
    numbers.push_back(item->get<double>());
  }
  return numbers;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> texts;
  for (const Json* item : items_of(key)) {
    if (!item->is_string()) refuse(key, "it must be a list of strings");
    texts.push_back(item->get<std::string>());
  }
  return texts;
}

std::vector<Config> Config::items(std::string_view key) const {
  std::vector<Config> items;
  for (const Json* item : items_of(key)) {
    auto object = std::make_shared<Json>(Json::object());
    (*object)[key] = *item;
    items.push_back({std::move(object), origin_, parents_});
  }
  return items;
}

void Config::refuse(std::string_view key, std::string_view objection) const {
  fail("{}: {} is {}, but {}", origin_, quote(parents_ + std::string(key)), describe(value_of(key)),
       objection);
}

const Json* Config::value_of(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::vector<const Json*> Config::items_of(std::string_view key) const {
  const Json* value = value_of(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

uint64_t Config::digest(bool (*ignores)(std::string_view key)) const {
  std::string text;
  append_canonical(*object_, ignores, text);
  return checksum(text);
}

}  // namespace tare
