#include "tare/dtype.h"

#include <algorithm>
#include <array>

namespace tare {
namespace {

struct Entry {
  DType dtype;
  std::string_view name;
  int bits;
};

constexpr auto kEntries = std::to_array<Entry>({
    {DType::kF32, "F32", 32},
    {DType::kF16, "F16", 16},
    {DType::kBF16, "BF16", 16},
    {DType::kF64, "F64", 64},
    {DType::kC64, "C64", 64},
    {DType::kF8E4M3, "F8_E4M3", 8},
    {DType::kF8E5M2, "F8_E5M2", 8},
    {DType::kF8E4M3Fnuz, "F8_E4M3FNUZ", 8},
    {DType::kF8E5M2Fnuz, "F8_E5M2FNUZ", 8},
    {DType::kF8E8M0, "F8_E8M0", 8},
    {DType::kF6E2M3, "F6_E2M3", 6},
    {DType::kF6E3M2, "F6_E3M2", 6},
    {DType::kF4, "F4", 4},
    {DType::kI64, "I64", 64},
    {DType::kI32, "I32", 32},
    {DType::kI16, "I16", 16},
    {DType::kI8, "I8", 8},
    {DType::kU64, "U64", 64},
    {DType::kU32, "U32", 32},
    {DType::kU16, "U16", 16},
    {DType::kU8, "U8", 8},
    {DType::kBool, "BOOL", 8},
});

const Entry& entry_of(DType dtype) { return kEntries.at(static_cast<size_t>(dtype)); }

}  // namespace

std::string_view name_of(DType dtype) { return entry_of(dtype).name; }

int bits_of(DType dtype) { return entry_of(dtype).bits; }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kEntries, name, &Entry::name);
  if (found == kEntries.end()) return std::nullopt;
  return found->dtype;
}

}  // namespace tare
