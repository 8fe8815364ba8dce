// A JSON object of settings, whose errors name the file and the key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tare {

/// Both ends are allowed.
template <class T>
struct Range {
  T lowest;
  T highest;
};

/// A key whose value is null counts as missing. A value of the wrong type or size throws.
class Config {
 public:
  static constexpr int64_t kMaxBytes = 16'000'000;
  static constexpr int kMaxDepth = 64;

  /// `object` is a JSON object, and `origin` names it in messages.
  Config(std::shared_ptr<const nlohmann::json> object, std::string origin)
      : Config(std::move(object), std::move(origin), "") {}
  /// `origin` names the text in messages. Python's NaN and Infinity are read as strings, so they
  /// are an error only where a number is asked for.
  static Config parse(std::string_view text, std::string origin);
  static Config read(const std::filesystem::path& file, int64_t max_bytes = kMaxBytes);
  /// The objects in a file that holds a list of them.
  static std::vector<Config> read_list(const std::filesystem::path& file);

  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] bool has(std::string_view key) const { return value_of(key) != nullptr; }
  /// Whether the key has the value that `json` spells, whatever its type.
  [[nodiscard]] bool equals(std::string_view key, std::string_view json) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] bool empty() const;
  /// The items of a list, as below.
  [[nodiscard]] int64_t count(std::string_view key) const { return std::ssize(items_of(key)); }
  /// The object under `key`, or an empty one.
  [[nodiscard]] Config child(std::string_view key) const;
  /// Adds the keys that are absent here. As in transformers, a null does not take the default.
  [[nodiscard]] Config with_defaults(const Config& defaults) const;
  [[nodiscard]] Config with_flag(std::string_view key, bool value) const;

  [[nodiscard]] std::optional<bool> find_flag(std::string_view key) const;
  [[nodiscard]] std::optional<int> find_integer(std::string_view key, Range<int> range) const;
  [[nodiscard]] std::optional<double> find_number(std::string_view key, Range<double> range) const;
  [[nodiscard]] std::optional<std::string> find_text(std::string_view key) const;

  /// False if it is missing.
  [[nodiscard]] bool flag(std::string_view key) const { return find_flag(key).value_or(false); }
  [[nodiscard]] int integer(std::string_view key, Range<int> range) const {
    return required(key, find_integer(key, range));
  }
  [[nodiscard]] double number(std::string_view key, Range<double> range) const {
    return required(key, find_number(key, range));
  }
  [[nodiscard]] std::string text(std::string_view key) const {
    return required(key, find_text(key));
  }

  // A lone value counts as a list of one, and a missing one as an empty list.
  [[nodiscard]] std::vector<int> integers(std::string_view key) const;
  [[nodiscard]] std::vector<double> numbers(std::string_view key, Range<double> range) const;
  [[nodiscard]] std::vector<std::string> texts(std::string_view key) const;
  /// For lists of lists: each item of the list, as an object that has it alone under `key`.
  [[nodiscard]] std::vector<Config> items(std::string_view key) const;

  /// The same for any spelling of the same settings, without the keys for which `ignores` holds.
  /// docs/formats/prefix.md defines it.
  [[nodiscard]] uint64_t digest(bool (*ignores)(std::string_view key)) const;

  /// Throws "FILE: KEY is VALUE, but OBJECTION".
  [[noreturn]] void refuse(std::string_view key, std::string_view objection) const;

 private:
  using Object = std::shared_ptr<const nlohmann::json>;

  Config(Object object, std::string origin, std::string parents)
      : object_(std::move(object)), origin_(std::move(origin)), parents_(std::move(parents)) {}

  [[nodiscard]] const nlohmann::json* value_of(std::string_view key) const;
  [[nodiscard]] std::vector<const nlohmann::json*> items_of(std::string_view key) const;

  template <class T>
  [[nodiscard]] T required(std::string_view key, std::optional<T> value) const {
    if (!value) refuse(key, "it is needed");
    return *std::move(value);
  }

  Object object_;
  std::string origin_;
  std::string parents_;  ///< The keys that lead here: "text_config.rope_scaling."
};

}  // namespace tare
