// Moves the keys and values of a prompt out of one engine and into the prefix cache of another:
// through a file, or over any link. docs/formats/prefix.md specifies the stream.
//
// Only whole pages travel, and never the one with the prompt's last token, which an engine must
// read itself. Recurrent layers send their state at the end of the last page, so such a prefix
// serves only prompts that begin with all of it. Coding runs on the caller's thread. An engine must
// outlive what is made from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tare/engine.h"
#include "tare/kv_profile.h"

namespace tare {

struct PrefixReport {
  int tokens = 0;              ///< Those whose keys and values are in the stream.
  std::int64_t bytes = 0;      ///< Of the stream.
  std::int64_t raw_bytes = 0;  ///< Of those keys and values, and any states, uncoded.
  KvProfile profile = KvProfile::kRaw;
};

struct ExportOptions {
  /// A cache that is lossy already sends its codes as they are, so there every profile is lossless.
  KvProfile profile = KvProfile::kLossless;
  /// As in Request. It travels with the stream, which then serves only requests with that salt.
  std::string cache_salt = {};
  int held_tokens = 0;  ///< The receiver has this many already, so their pages are left out.
  /// If set, the stream carries this salt, and `cache_salt` names only the sender's own pages.
  std::optional<std::string> stream_salt = {};
};

/// Reads a prompt, or finds it in the cache, and gives the stream while it is still reading.
class TARE_API PrefixExport {
 public:
  /// Throws if the prompt is invalid.
  PrefixExport(Engine& engine, std::vector<Token> prompt, const ExportOptions& options = {});
  ~PrefixExport();

  /// Blocks for the next bytes, which last until the next call. They are empty at the end. The
  /// engine reads only so far ahead of these calls.
  std::span<const std::byte> next();
  /// Makes `next` throw. Unlike that, any thread may call it.
  void cancel();
  /// How many of the report's tokens `next` has given.
  [[nodiscard]] int given_tokens() const;
  /// Its sizes are those so far.
  [[nodiscard]] PrefixReport report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Takes a stream piece by piece. Nothing of it reaches the prefix cache unless `finish` succeeds.
/// `origin` names the stream in messages.
class TARE_API PrefixImport {
 public:
  /// For a stream of any prompt, whose profile is within `kv_floor`. It serves the requests that
  /// have that floor.
  PrefixImport(Engine& engine, KvProfile kv_floor, std::string origin);
  /// For a stream of the request's prompt alone, with its salt and within its floor. It sets the
  /// pages aside at once, and throws if there is no room.
  PrefixImport(Engine& engine, const Request& request, std::string origin);
  ~PrefixImport();

  /// The tokens that were cached already, and those that are cached or have arrived.
  [[nodiscard]] int held_tokens() const;
  [[nodiscard]] int arrived_tokens() const;
  /// Whether the pages are gone, perhaps to requests that ran short. Then `finish` throws.
  [[nodiscard]] bool was_recalled() const;

  /// Throws if the stream is another model's or is corrupt, and so does every later call.
  void feed(std::span<const std::byte> bytes);
  /// Throws if the stream was cut short.
  PrefixReport finish();
  /// Gives the pages back, as destroying it does. Any thread may call it.
  void cancel();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// How many tokens of the request's prompt the prefix cache holds now.
TARE_API int cached_tokens(Engine& engine, const Request& request);

struct SaveOptions {
  ExportOptions stream;
  bool overwrite = false;
  /// Called with the tokens saved so far, and their total. It may throw to stop the saving.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress = {};
};

/// The file appears whole or not at all.
TARE_API PrefixReport save_prefix(Engine& engine, std::vector<Token> prompt,
                                  const std::filesystem::path& file,
                                  const SaveOptions& options = {});
TARE_API PrefixReport load_prefix(Engine& engine, const std::filesystem::path& file,
                                  KvProfile kv_floor = KvProfile::kLossless);

struct ProfileCost {
  KvProfile profile = KvProfile::kRaw;
  double ratio = 1;  ///< Raw bytes for each byte of the stream.
  double speed = 0;  ///< Raw bytes a second, through the encoder and then the decoder.
};

/// Times each profile on this machine, on the keys and values of a short made-up prompt.
TARE_API std::vector<ProfileCost> measure_profiles(Engine& engine);

/// KVServe's rule: of the profiles within the floor, the one that takes least time to code and to
/// send over a link of so many bytes a second.
TARE_API KvProfile choose_profile(std::span<const ProfileCost> costs, double link_speed,
                                  KvProfile kv_floor);

}  // namespace tare
