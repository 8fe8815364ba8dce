#include "llm/vision/image_store.h"

#include "core/hash.h"

namespace tare {
namespace {

constexpr int64_t kKeptPixelBytes = 512 << 20;
constexpr int64_t kKeptFeatureBytes = 256 << 20;
constexpr int kKeptImages = 4096;

}  // namespace

std::vector<PlacedImage> ImageStore::place(Request& request, const Vision& vision) {
  std::vector<PlacedImage> placed;
  const std::vector<Token>& prompt = request.prompt;
  for (Image& image : request.images) {
    const auto from = prompt.begin() + (placed.empty() ? 0 : placed.back().end());
    placed.push_back(intern(std::move(image), request.cache_salt, vision));
    placed.back().first =
        static_cast<int>(std::find(from, prompt.end(), vision.token) - prompt.begin());
  }
  return placed;
}

PlacedImage ImageStore::intern(Image image, const std::string& salt, const Vision& vision) {
  const uint64_t hash = checksum(image.pixels);
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.hash == hash && entry.salt == salt && *entry.image.pixels == image;
  });
  if (known != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, known);
  } else {
    PlacedImage fresh{.rows = image.height / vision.cell(),
                      .columns = image.width / vision.cell(),
                      .stand_in = vision.stand_in,
                      .is_span = vision.span > 0,
                      .serial = ++last_serial_};
    fresh.pixels = std::make_shared<const Image>(std::move(image));
    const int64_t bytes = int64_t{4} * fresh.end() * vision.graph.nodes().back().width();
    entries_.push_front({hash, salt, std::move(fresh), bytes});
  }
  PlacedImage& latest = entries_.front().image;
  if (!latest.features) latest.features = std::make_shared<std::vector<float>>();
  PlacedImage placed = latest;
  trim();
  return placed;
}

void ImageStore::trim() {
  int64_t pixel_bytes = 0;
  int64_t feature_bytes = 0;
  auto entry = entries_.begin();
  for (int count = 0; remembers_ && entry != entries_.end() && count < kKeptImages;
       ++entry, ++count) {
    pixel_bytes += std::ssize(entry->image.pixels->pixels);
    if (pixel_bytes > kKeptPixelBytes) break;
    feature_bytes += entry->feature_bytes;
    if (feature_bytes > kKeptFeatureBytes && count > 0) entry->image.features.reset();
  }
  entries_.erase(entry, entries_.end());
}

}  // namespace tare
