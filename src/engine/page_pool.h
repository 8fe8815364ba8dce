// Who holds which KV page, and the prefix cache over whole pages.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <queue>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/calls.h"
#include "tare/request.h"

namespace tare {

constexpr int pages_for(int tokens) { return tokens / kPageTokens + (tokens % kPageTokens != 0); }

/// The pages of one sequence, in order.
struct PageList {
  std::vector<int32_t> pages;
  int shared = 0;  ///< This many of the first are full, and in the cache. Nobody writes to them.

  [[nodiscard]] int size() const { return static_cast<int>(pages.size()); }
};

/// The first tokens of a sequence.
struct Prefix {
  std::span<const Token> tokens;
  std::string_view salt;
};

struct PoolOptions {
  int pages = 0;
  /// A page that was never used is taken only while fewer than this many lie idle in the cache:
  /// that bounds the memory that is committed for the cache's sake. Zero turns the cache off.
  int cached_pages = 0;
};

class PagePool {
 public:
  explicit PagePool(PoolOptions options) : options_(options) {}

  [[nodiscard]] int total() const { return options_.pages; }
  [[nodiscard]] int used() const { return used_; }
  [[nodiscard]] int cached() const { return static_cast<int>(idle_.size()); }
  [[nodiscard]] int available() const { return total() - used_; }

  /// Extends the list to `size` pages. The missing ones must be available.
  void grow(PageList& list, int size);
  /// Gives back its pages after the first `size`, none of which is shared.
  void shrink(PageList& list, int size);
  /// Extends the list's shared pages by those of `prefix` that are cached.
  void adopt(PageList& list, Prefix prefix);
  /// Caches the full pages of `prefix`, all of which has been computed. Where an equal page is
  /// cached already, the list takes that one instead.
  void publish(PageList& list, Prefix prefix);
  /// Empties the list. Its shared pages stay cached until their room is needed.
  void release(PageList& list);

 private:
  /// Keys are compared whole and never hashed, so no two prefixes can collide.
  struct Key {
    uint64_t parent = 0;  ///< The serial of the page before. Zero for a first page.
    std::array<Token, kPageTokens> tokens = {};
    std::string salt;  ///< Only in a first page.

    auto operator<=>(const Key&) const = default;
  };
  using Cache = std::map<Key, int32_t>;

  struct Page {
    int holders = 0;
    uint64_t serial = 0;    ///< Names its contents, and is never used twice. Zero if not cached.
    Cache::iterator entry;  ///< Valid while it is cached.
    std::list<int32_t>::iterator idle_place;  ///< Valid while it is cached and has no holder.
  };

  /// Whether `prefix` fills the page after the list's shared ones, and that page's key.
  [[nodiscard]] bool fills_next(const PageList& list, Prefix prefix) const;
  [[nodiscard]] Key next_key(const PageList& list, Prefix prefix) const;
  /// Makes a cached page the list's next shared one.
  void share(PageList& list, int32_t page);
  int32_t take_unheld();
  void drop(int32_t page);

  PoolOptions options_;
  std::vector<Page> pages_;  ///< Those that have ever been used.
  std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> free_;
  std::list<int32_t> idle_;  ///< Cached and not held, least recently used first.
  Cache cache_;
  uint64_t last_serial_ = 0;
  int used_ = 0;
};

}  // namespace tare
