// Recognises images by their pixels.
#pragma once

#include <list>
#include <mutex>
#include <string>

#include "llm/models/vision.h"
#include "llm/vision/placed_image.h"

namespace tare {

/// Remembers the latest images, so that an equal one has the same serial in the prefix cache, and
/// needs the tower no more. Pixels are compared whole, so no two images can collide. Any thread may
/// use it.
class ImageStore {
 public:
  explicit ImageStore(bool remembers) : remembers_(remembers) {}

  /// Takes the images of a request that has been through `admit`.
  std::vector<PlacedImage> place(Request& request, const Vision& vision);

 private:
  struct Entry {
    uint64_t hash;
    std::string salt;  ///< How soon an answer comes must not tell what another caller has sent.
    PlacedImage image;
    int64_t feature_bytes;
  };

  PlacedImage intern(Image image, const std::string& salt, const Vision& vision);
  /// Forgets the least recent features, which are larger, long before their pixels.
  void trim();

  const bool remembers_;
  std::mutex mutex_;
  std::list<Entry> entries_;  ///< The most recent first.
  uint64_t last_serial_ = 0;
};

}  // namespace tare
