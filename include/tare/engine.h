// Runs a language model: token ids in, and token ids or embeddings out.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "tare/device.h"
#include "tare/error.h"
#include "tare/generation.h"
#include "tare/notifier.h"
#include "tare/request.h"

namespace tare {

namespace comm {
class Transport;
}

/// Made-up weights in a named shape, such as "llama-1b" or "llama-8b", or in that of the text
/// of a config.json.
struct RandomModel {
  std::string shape;
};

/// A Hugging Face folder, or a shape.
using ModelSource = std::variant<std::filesystem::path, RandomModel>;

/// Where the draft tokens of speculative decoding come from. One step checks them all, and no
/// answer changes.
enum class Draft : std::uint8_t {
  kAuto,  ///< As kNgram, but only where measurements say that it pays.
  kNone,
  kNgram,  ///< What followed the last few tokens earlier in the text.
  kSelf,   ///< A low-precision copy of the model's own weights.
};

/// The type in which a folder's weights run. Made-up ones keep that of their shape.
enum class WeightType : std::uint8_t {
  kAuto,  ///< The checkpoint's own.
  kBF16,  ///< F32 and F16 are rounded to BF16, and so can be packed. Quantised weights are kept.
};

/// What a model is loaded for.
enum class ModelTask : std::uint8_t {
  kAuto,  ///< What its folder declares.
  kGenerate,
  kEmbed,   ///< A vector for each text.
  kRerank,  ///< A score for each pair of texts: a vector of one.
};

struct EngineOptions {
  DeviceOptions device;
  /// For a folder that was packed as differences from another model: that model.
  std::filesystem::path base = {};
  /// The most tokens in a prompt and its answer. Zero takes the model's own limit, or as much of it
  /// as fits the memory. Any other value that does not fit is refused.
  int max_context = 0;
  int max_sequences = 64;  ///< How many requests run at once. Others wait their turn.
  /// The most prompt tokens in one step. Zero takes 2048 on a GPU, and on the CPU as many, from
  /// 128 to 256, as keep a kernel's rows in the processor's cache.
  int step_tokens = 0;
  /// The size of the KV pool. Zero takes what `max_sequences` full contexts need, up to a share of
  /// the free memory that leaves room for other programs.
  std::int64_t kv_bytes = 0;
  /// If not zero, the share of the device's free memory that weights and pool may take together.
  double memory_fraction = 0;
  bool prefix_cache = true;
  /// Called on the constructing thread with the bytes of weights read so far, and their total. It
  /// may throw to stop the loading.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress;
  KvFormat kv = KvFormat::kExact;
  Draft draft = Draft::kAuto;
  /// Divides the model among these ranks: see tare/parallel.h. Sizes are then those of each rank.
  std::shared_ptr<comm::Transport> ranks = {};
  double rank_timeout = 600;  ///< The seconds that a rank waits for another, while loading too.
  /// Layers whose keys and values stay exact, whatever `kv` is. Negative ones count from the end.
  std::vector<int> kv_exact_layers = {};
  /// A text of 64 tokens or more to train KvFormat::kPq on. Without one, the model writes its own.
  std::vector<Token> kv_calibration = {};
  WeightType dtype = WeightType::kAuto;
  /// A model that embeds or reranks ignores the options of the KV cache and of drafts, and takes
  /// the lesser of `max_context` and the length that it declares.
  ModelTask task = ModelTask::kAuto;
  /// The folders of PEFT's LoRA adapters, by the names that requests choose them by.
  std::map<std::string, std::filesystem::path> lora = {};
};

/// What does not change once an engine is loaded.
struct EngineInfo {
  Device device = Device::kCpu;    ///< kCpu or kCuda.
  std::string device_description;  ///< "AVX2, 8 threads" or "NVIDIA H100 80GB HBM3".
  /// Lines for the user, such as why a GPU goes unused or that the context was shrunk to fit.
  std::vector<std::string> notes;
  std::int64_t weight_bytes = 0;  ///< As held, metadata and padding included.
  std::int64_t draft_bytes = 0;   ///< The part of that which is the copy for Draft::kSelf.
  std::int64_t dense_bytes = 0;   ///< As the checkpoint has them.
  std::int64_t step_bytes = 0;    ///< Read for one token: no untied embedding, no idle experts.
  /// Of a sequence that fills the context: metadata, padding and exact pages included.
  std::int64_t kv_bytes_per_token = 0;
  int context = 0;
  int vocabulary = 0;
  int page_tokens = 0;  ///< The tokens in a KV page. Prefixes are shared in whole pages.
  std::vector<Token> end_tokens;
  /// Those of generation_config.json. Whoever turns the tokens into text has to look for them.
  std::vector<std::string> stop_strings;
  double load_seconds = 0;
  ModelTask task = ModelTask::kGenerate;
  int embedding_width = 0;  ///< Zero if it generates.
  std::vector<std::string> adapters;
  std::int64_t adapter_bytes = 0;  ///< Of all of them. `weight_bytes` leaves them out.
  /// Negative if the model takes no images. The rest is then zero.
  Token image_token = -1;
  /// An image has a token for each whole square of so many pixels a side.
  int image_cell = 0;
  /// If not zero, every image is a square with this side. Otherwise sides are multiples of the
  /// cell.
  int image_side = 0;
};

struct EngineStats {
  int queued = 0;
  int running = 0;
  int used_pages = 0;    ///< Held by requests.
  int cached_pages = 0;  ///< Held by the prefix cache alone, and given up when needed.
  int total_pages = 0;
  // Counts since loading.
  std::int64_t steps = 0;
  std::int64_t prompt_tokens = 0;  ///< Those from the cache included.
  std::int64_t cached_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t drafted_tokens = 0;   ///< Draft tokens that were checked.
  std::int64_t accepted_tokens = 0;  ///< Those that were right, and so count as generated.
  std::int64_t preemptions = 0;
  /// If not empty, the device failed with this message, and every request is refused.
  std::string failure;
};

class PrefixHost;

/// A loaded model, and a thread that batches all requests to it. Any thread may call any method.
class TARE_API Engine {
 public:
  explicit Engine(const ModelSource& model, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  /// Cancels the requests that have not finished.
  ~Engine();

  [[nodiscard]] const EngineInfo& info() const;
  [[nodiscard]] EngineStats stats() const;

  /// Queues a request. Throws if it is invalid, or could never fit.
  [[nodiscard]] Generation submit(Request request);
  /// Queues all of them at one instant, in order, or throws and queues none.
  [[nodiscard]] std::vector<Generation> submit_all(std::vector<Request> requests);
  /// Submits a request, and waits for all of its answer. Throws if it fails.
  Output generate(Request request);

  /// Writes the logits that follow each token, or each of the last few: [rows, vocabulary].
  /// `on_wait` is called twenty times a second meanwhile, and may throw to cancel the work.
  void logits(std::span<const Token> tokens, std::span<float> into,
              KvProfile kv_floor = KvProfile::kLossless, const std::function<void()>& on_wait = {},
              const std::string& lora = {}, std::vector<Image> images = {});
  /// For a model that embeds or reranks: writes a row of `embedding_width` for each text. Texts
  /// share steps, without padding. An error names its text, and `on_wait` is as above.
  void embed(std::vector<Request> texts, std::span<float> into,
             const std::function<void()>& on_wait = {});

  /// For Tare's own use: see tare/prefix.h.
  [[nodiscard]] PrefixHost& prefix_host();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare
