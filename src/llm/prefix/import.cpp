#include <algorithm>
#include <deque>
#include <exception>
#include <utility>

#include "codecs/prefix/stream.h"
#include "core/error.h"
#include "llm/prefix/host.h"
#include "tare/prefix.h"

namespace tare {
namespace {

/// Decoding runs about this far ahead of an engine that is busy with a long step.
constexpr int64_t kDecodedBytesAhead = 64 << 20;

std::string_view cache_name(const prefix::Identity& identity) {
  const auto lossy = std::ranges::max(identity.layers, {}, &prefix::Layer::format);
  return std::array{"exact", "fp8", "int4", "pq"}.at(static_cast<size_t>(lossy.format));
}

void require_alike(const prefix::Identity& theirs, const prefix::Identity& ours,
                   std::string_view origin) {
  if (theirs.model != ours.model || theirs.states != ours.states) {
    fail("{} is from another model: the weights or the configuration differ", origin);
  }
  if (cache_name(theirs) != cache_name(ours)) {
    fail("{} is from a KV cache of format {}, but this one's is {}", origin, cache_name(theirs),
         cache_name(ours));
  }
  if (theirs.layers != ours.layers) fail("{} is from a KV cache with other exact layers", origin);
  if (theirs.codebooks != ours.codebooks)
    fail("{} is from a KV cache with other codebooks", origin);
}

void repay(const std::shared_ptr<Loan>& loan, PagePool& pool, Loans& loans) {
  pool.release(loan->list);
  loan->recalled = true;
  std::erase(loans, loan);
}

}  // namespace

struct PrefixImport::State {
  State(Engine& engine, KvProfile floor, std::string name)
      : host(PrefixHost::of(engine)),
        kv_floor(floor),
        origin(std::move(name)),
        reader({.origin = origin,
                .on_header = [this](const prefix::Header& header) { begin(header); },
                .on_run = [this](const prefix::Run& run) { store(run); }}) {}

  /// Takes those of the prefix's pages that are cached, and empty ones for the rest.
  void borrow(std::span<const Token> prefix, std::string_view its_salt) {
    tokens.assign(prefix.begin(), prefix.end());
    key = cache_key(its_salt, kv_floor);
    Task task([this](PagePool& pool, Loans& loans) {
      pool.fit_length(loan->list, static_cast<int>(tokens.size()) + kSpareTokens);
      pool.adopt(loan->list, {tokens, *key});
      pool.states().release(loan->list.state);  // Nothing will go on from that snapshot.
      arrived = held = loan->list.shared;
      const int pages = pages_for(static_cast<int>(tokens.size()));
      if (pages == held) return pool.release(loan->list);
      pool.slide(loan->list, pages);
      if (pool.missing(loan->list, pages) > pool.available() || !pool.has_slot(loan->list)) {
        pool.release(loan->list);
        fail("the KV cache has no room now for the {} tokens of {}", tokens.size(), origin);
      }
      pool.grow(loan->list, pages);
      pool.widen(loan->list);
      pool.open(loan->list, kPageTokens);
      loans.push_back(loan);
    });
    host.loop().send(std::move(task)).get();
  }

  void begin(const prefix::Header& header) {
    prefix::Identity theirs = header.identity;
    if (!reader.has_digest()) {
      theirs.model = host.identity().model;
      theirs.codebooks = host.identity().codebooks;
    }
    require_alike(theirs, host.identity(), origin);
    salt = header.salt;
    if (!is_within(header.profile, kv_floor)) {
      fail("{} has the lossy profile {}, but the KV floor is {}", origin, name_of(header.profile),
           name_of(kv_floor));
    }
    if (std::ssize(header.tokens) > host.terms().context) {
      fail("{} has {} tokens, but the context holds only {}", origin, header.tokens.size(),
           host.terms().context);
    }
    if (!key) borrow(header.tokens, header.salt);
    if (header.tokens != tokens || cache_key(header.salt, kv_floor) != key) {
      fail("{} is for another prompt or salt", origin);
    }
    if (header.first_page > held) {
      fail("{} leaves out its first {} tokens, of which only {} are cached", origin,
           header.first_page * kPageTokens, held * kPageTokens);
    }
    report = {.tokens = (header.pages() - header.first_page) * kPageTokens,
              .profile = header.profile};
  }

  void store(const prefix::Run& run) {
    require_pages();
    report.raw_bytes += std::ssize(run.bytes);
    if (run.extent.end() <= held || !reader.has_digest()) return;
    const PageConverter& converter = host.converter();
    Task task([&converter, loan = loan, origin = origin, images = converter.from_plain(run)](
                  PagePool& pool, Loans&) {
      if (loan->recalled) return;
      PageList& list = loan->list;
      int slot = -1;
      if (images.extent.has_states) {
        slot = pool.states().reserve_snapshot(list.state, images.extent.end() * kPageTokens);
        if (slot < 0) fail("the KV cache has no room now for the recurrent state of {}", origin);
      }
      converter.upload(images, table_of(list, slot), list.shared);
    });
    uploads.push_back(host.loop().send(std::move(task)));
    await_uploads(kDecodedBytesAhead / run.bytes.size() + 1);
    arrived = run.extent.end();
  }

  void await_uploads(size_t most_left) {
    for (; uploads.size() > most_left; uploads.pop_front()) uploads.front().get();
  }

  void publish() {
    reader.finish();
    await_uploads(0);
    Task task([this](PagePool& pool, Loans& loans) {
      require_pages();
      if (loan->list.size() > 0 && reader.has_digest())
        pool.publish(loan->list, {tokens, key.value_or("")});
      repay(loan, pool, loans);
    });
    host.loop().send(std::move(task)).get();
    if (!reader.has_digest() && !tokens.empty()) prefill();
  }

  void prefill() {
    Request request{.prompt = tokens, .max_tokens = 0, .cache_salt = salt, .kv_floor = kv_floor};
    request.prompt.resize(std::min<size_t>(tokens.size() + kSpareTokens, host.terms().context));
    host.loop().submit(std::move(request)).wait();
  }

  void require_pages() const {
    if (loan->recalled) fail("the KV pages for {} were taken back", origin);
  }

  /// Once anything has failed, so does all else, whatever the caller makes of the exception.
  template <class Work>
  void attempt(const Work& work) {
    if (failure) std::rethrow_exception(failure);
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
      throw;
    }
  }

  PrefixHost& host;
  KvProfile kv_floor;
  std::string origin;
  prefix::Reader reader;
  std::shared_ptr<Loan> loan = std::make_shared<Loan>();
  // Known once the pages are borrowed.
  std::vector<Token> tokens;
  std::string salt;
  std::optional<std::string> key;
  int held = 0;
  int arrived = 0;

  std::deque<std::future<void>> uploads;
  std::exception_ptr failure;
  PrefixReport report;
  int64_t fed_bytes = 0;
};

PrefixImport::PrefixImport(Engine& engine, KvProfile kv_floor, std::string origin)
    : state_(std::make_unique<State>(engine, kv_floor, std::move(origin))) {}

PrefixImport::PrefixImport(Engine& engine, const Request& request, std::string origin)
    : PrefixImport(engine, request.kv_floor, std::move(origin)) {
  check_prompt(request.prompt, 0, false, state_->host.terms());
  state_->borrow(movable_part(request.prompt), request.cache_salt);
}

PrefixImport::~PrefixImport() { cancel(); }

int PrefixImport::held_tokens() const { return state_->held * kPageTokens; }

int PrefixImport::arrived_tokens() const { return state_->arrived * kPageTokens; }

bool PrefixImport::was_recalled() const { return state_->loan->recalled; }

void PrefixImport::feed(std::span<const std::byte> bytes) {
  state_->attempt([&] { state_->reader.feed(archive::bytes_in(bytes)); });
  state_->fed_bytes += std::ssize(bytes);
}

PrefixReport PrefixImport::finish() {
  state_->attempt([&] { state_->publish(); });
  state_->report.bytes = state_->fed_bytes;
  return state_->report;
}

void PrefixImport::cancel() try {
  state_->host.loop().send(
      Task([loan = state_->loan](PagePool& pool, Loans& loans) { repay(loan, pool, loans); }));
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): a stopped engine needs no pages back
}

int cached_tokens(Engine& engine, const Request& request) {
  const std::string key = cache_key(request.cache_salt, request.kv_floor);
  int pages = 0;
  Task task([&](PagePool& pool, Loans&) {
    PageList list;
    pool.fit_length(list, static_cast<int>(request.prompt.size()));
    pool.adopt(list, {movable_part(request.prompt), key});
    pages = list.shared;
    pool.release(list);
  });
  engine.prefix_host().loop().send(std::move(task)).get();
  return pages * kPageTokens;
}

}  // namespace tare
