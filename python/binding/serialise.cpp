// Requests and outputs as bytes, for the server's worker processes. Both ends are the same build,
// so this is no format: values are copied as they lie in memory.
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "binding.h"
#include "tare/request.h"

namespace tare::python {
namespace {

// A structured binding names every member, so a new one cannot be forgotten here.
auto members_of(Sampling& sampling) {
  auto& [temperature, top_k, top_p, min_p, repetition, presence, frequency, bias, seed] = sampling;
  return std::tie(temperature, top_k, top_p, min_p, repetition, presence, frequency, bias, seed);
}

/// All but the notifier, which belongs to one process.
auto members_of(Request& request) {
  auto& [prompt, max_tokens, min_tokens, sampling, stop_tokens, ignore_eos, token_limit, logprobs,
         prompt_logprobs, salt, kv_floor, masked, open_prompt, notifier, notify_seconds, group,
         priority, lora, instruction_tokens, pair_start, images] = request;
  return std::tie(prompt, max_tokens, min_tokens, sampling, stop_tokens, ignore_eos, token_limit,
                  logprobs, prompt_logprobs, salt, kv_floor, masked, open_prompt, notify_seconds,
                  group, priority, lora, instruction_tokens, pair_start, images);
}

auto members_of(Image& image) {
  auto& [width, height, pixels] = image;
  return std::tie(width, height, pixels);
}

auto members_of(Logprobs& logprobs) {
  auto& [chosen, alternatives] = logprobs;
  return std::tie(chosen, alternatives);
}

auto members_of(Output& output) {
  auto& [tokens, logprobs, prompt_logprobs, finish_reason, error, error_kind, usage, embedding] =
      output;
  return std::tie(tokens, logprobs, prompt_logprobs, finish_reason, error, error_kind, usage,
                  embedding);
}

using LogitBias = std::unordered_map<Token, float>;

/// Walks a value in either direction: `copy(address, size)` writes or reads its next bytes.
template <class Value, class Copy>
void copy_members(Value& value, const Copy& copy) {
  if constexpr (std::is_trivially_copyable_v<Value>) {
    copy(&value, sizeof(value));
  } else if constexpr (std::is_same_v<Value, LogitBias>) {
    std::vector<TokenScore> entries;
    entries.reserve(value.size());
    for (const auto& [token, bias] : value) entries.push_back({token, bias});
    copy_members(entries, copy);
    value.reserve(entries.size());
    for (const auto& [token, bias] : entries) value.try_emplace(token, bias);
  } else if constexpr (requires { value.resize(0); }) {
    size_t count = value.size();
    copy_members(count, copy);
    value.resize(count);
    if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
      if (count > 0) copy(value.data(), count * sizeof(value[0]));
    } else {
      for (auto& element : value) copy_members(element, copy);
    }
  } else {
    std::apply([&](auto&... members) { (copy_members(members, copy), ...); }, members_of(value));
  }
}

template <class Value>
nb::bytes serialise(Value& value) {
  std::string bytes;
  copy_members(value, [&](const void* from, size_t size) {
    bytes.append(static_cast<const char*>(from), size);
  });
  return nb::bytes(bytes.data(), bytes.size());
}

template <class Value>
Value deserialise(const nb::bytes& bytes) {
  std::string_view rest(bytes.c_str(), bytes.size());
  Value value;
  copy_members(value, [&](void* to, size_t size) {
    if (size > rest.size()) throw Error("a worker's message is cut short", ErrorKind::kSystem);
    std::memcpy(to, rest.data(), size);
    rest.remove_prefix(size);
  });
  return value;
}

}  // namespace

void bind_serialising(nb::module_& module) {
  module.def("serialise_request", serialise<Request>);
  module.def("deserialise_request", deserialise<Request>);
  module.def("serialise_output", serialise<Output>);
  module.def("deserialise_output", deserialise<Output>);
}

}  // namespace tare::python
