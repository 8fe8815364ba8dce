#include "layouts/encodings.h"
#include "registry/format.h"

namespace tare {

std::span<const WeightFormat> weight_formats() {
  static const std::vector<WeightFormat> all = [] {
    std::vector<WeightFormat> formats;
#define TARE_ADD(folder) add_##folder##_formats(formats);
    TARE_EACH_LAYOUT(TARE_ADD)
    return formats;
  }();
  return all;
}

}  // namespace tare
