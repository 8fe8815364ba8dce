#include <algorithm>
#include <condition_variable>
#include <deque>
#include <utility>

#include "codecs/prefix/stream.h"
#include "core/ending.h"
#include "core/error.h"
#include "llm/prefix/host.h"
#include "tare/prefix.h"

namespace tare {
namespace {

/// The engine reads about this much of keys and values ahead of a slow link.
constexpr int64_t kBytesAhead = 256 << 20;

/// Carries runs from the engine's thread to the caller's.
class Outlet {
 public:
  void push(PageImages run) {
    const std::scoped_lock lock(mutex_);
    runs_.push_back(std::move(run));
    changed_.notify_one();
  }

  void close(bool drop_runs) {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    dropped_ = dropped_ || drop_runs;
    changed_.notify_one();
  }

  /// Blocks. There is none if no more will come.
  std::optional<PageImages> pop() {
    process_.require_current("the model");
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !runs_.empty(); });
    if (dropped_ || runs_.empty()) return std::nullopt;
    PageImages run = std::move(runs_.front());
    runs_.pop_front();
    return run;
  }

 private:
  Process process_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<PageImages> runs_;
  bool closed_ = false;
  bool dropped_ = false;
};

/// Copies out each block as soon as it is final, and hands on each run.
class RunTap final : public Tap {
 public:
  RunTap(const PageConverter& converter, prefix::Header header, std::shared_ptr<Outlet> outlet)
      : converter_(converter),
        header_(std::move(header)),
        outlet_(std::move(outlet)),
        next_(header_.first_page),
        run_(converter.blank(run_at(header_, next_))) {}
  ~RunTap() override { outlet_->close(false); }

  void see(const PageList& list) override {
    while (run_.extent.pages > 0 && next_ < list.shared) {
      converter_.download(next_++, table_of(list, list.state.current()), run_);
      if (next_ < run_.extent.end()) continue;
      outlet_->push(std::exchange(run_, converter_.blank(run_at(header_, next_))));
    }
  }
  [[nodiscard]] int next_block() const override { return next_; }
  /// It then sees the last block while the sequence's state is the one at that block's end.
  [[nodiscard]] int pause_at() const override {
    return header_.identity.states.empty() ? 0 : header_.pages() * kPageTokens;
  }

 private:
  const PageConverter& converter_;
  prefix::Header header_;
  std::shared_ptr<Outlet> outlet_;
  int next_;
  PageImages run_;
};

prefix::Header header_for(const PrefixHost& host, std::span<const Token> prompt,
                          const ExportOptions& options) {
  if (prompt.empty()) fail("the prompt is empty");
  check_prompt(prompt, 0, false, host.terms());
  const std::string salt = options.stream_salt.value_or(options.cache_salt);
  cache_key(salt, KvProfile::kLossless);
  if (options.held_tokens < 0)
    fail("held_tokens must be at least 0, but is {}", options.held_tokens);
  const std::span tokens = movable_part(prompt);
  const bool is_exact = host.identity().is_exact();
  return {
      .identity = host.identity(),
      .profile = is_exact ? options.profile : std::min(options.profile, KvProfile::kLossless),
      .salt = salt,
      .first_page = std::min(options.held_tokens, static_cast<int>(tokens.size())) / kPageTokens,
      .tokens = {tokens.begin(), tokens.end()}};
}

}  // namespace

struct PrefixExport::State {
  State(Engine& engine, std::vector<Token> tokens, const ExportOptions& options)
      : host(PrefixHost::of(engine)),
        prompt(std::move(tokens)),
        writer(header_for(host, prompt, options)),
        pages_ahead(std::max<int64_t>(kBytesAhead / host.converter().block_bytes(),
                                      int64_t{2} * prefix::kPagesInRun)),
        next_page(writer.header().first_page) {
    const prefix::Header& header = writer.header();
    report = {.tokens = (header.pages() - next_page) * kPageTokens, .profile = header.profile};
    if (report.tokens == 0) return;
    prompt.resize(std::min<size_t>(header.tokens.size() + kSpareTokens, host.terms().context));
    reading =
        host.loop().submit({.max_tokens = 0, .cache_salt = options.cache_salt, .open_prompt = true},
                           std::make_unique<RunTap>(host.converter(), header, outlet));
    read_ahead();
  }

  void read_ahead() {
    // A prompt that will outgrow a short rope must do so before any page is sent.
    const int64_t wanted =
        std::max<int64_t>((next_page + pages_ahead) * kPageTokens, host.short_context());
    const size_t end = std::min<size_t>(prompt.size(), wanted + kSpareTokens);
    if (!reading || end == given) return;
    reading->append(std::span(prompt).subspan(given, end - given));
    given = end;
    if (given == prompt.size()) reading->close_prompt();
  }

  void write_run() {
    const std::optional<PageImages> images = outlet->pop();
    if (!images) {
      if (reading) reading->wait();  // It throws if the engine has failed.
      fail("the export was cancelled");
    }
    next_page = images->extent.end();
    read_ahead();
    const prefix::Run run = host.converter().to_plain(*images);
    report.raw_bytes += std::ssize(run.bytes);
    writer.add(run);
  }

  PrefixHost& host;
  std::vector<Token> prompt;
  prefix::Writer writer;
  int64_t pages_ahead;
  int next_page;
  size_t given = 0;  ///< The tokens that the engine has.
  std::shared_ptr<Outlet> outlet = std::make_shared<Outlet>();
  std::optional<Generation> reading;
  PrefixReport report;
};

PrefixExport::PrefixExport(Engine& engine, std::vector<Token> prompt, const ExportOptions& options)
    : state_(std::make_unique<State>(engine, std::move(prompt), options)) {}

PrefixExport::~PrefixExport() = default;

std::span<const std::byte> PrefixExport::next() {
  State& state = *state_;
  // The header goes at once, so that a receiver need not wait to refuse it.
  if (state.report.bytes > 0 && state.next_page < state.writer.header().pages()) state.write_run();
  const auto bytes = std::as_bytes(state.writer.take());
  state.report.bytes += std::ssize(bytes);
  return bytes;
}

void PrefixExport::cancel() {
  if (state_->reading) state_->reading->cancel();
  state_->outlet->close(true);
}

int PrefixExport::given_tokens() const {
  return (state_->next_page - state_->writer.header().first_page) * kPageTokens;
}

PrefixReport PrefixExport::report() const { return state_->report; }

}  // namespace tare
