// A short, seeded run of the fuzz targets, which needs no libFuzzer.
#include <gtest/gtest.h>

#include <array>
#include <filesystem>
#include <random>
#include <string>

#include "core/files/file.h"
#include "fuzz/targets.h"

namespace tare::fuzz {
namespace {

constexpr auto kValues = std::to_array<std::string_view>(
    {"0", "1", "-1", "3", "0.5", "1e-300", "1e400", "2147483648", "9223372036854775807",
     "18446744073709551616", "NaN", "null", "true", "[]", "{}", "[[1]]", R"("\n")", "\"\xff\""});

/// Changes a byte, drops a few, or puts an awkward value in the place of another.
void mutate(std::string& text, std::mt19937& random) {
  const size_t at = random() % text.size();
  const size_t before_value = text.find_first_of(":[", at);
  const auto choice = random() % 4;
  if (choice == 0) {
    text[at] = static_cast<char>(random());
  } else if (choice == 1 || before_value == std::string::npos) {
    text.erase(at, random() % 8);
  } else {
    const size_t value = before_value + 1;
    text.replace(value, text.find_first_of(",]}", value) - value,
                 kValues[random() % kValues.size()]);
  }
}

void mutate_corpus(const std::string& name, bool (*target)(std::string_view)) {
  constexpr int kRounds = 3000;
  int seeds = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(std::filesystem::path(TARE_FUZZ_CORPUS) / name)) {
    if (!entry.path().has_extension()) continue;
    SCOPED_TRACE(entry.path());
    const InputFile file(entry.path());
    const std::string seed = file.read_string(0, file.size());
    ASSERT_TRUE(target(seed));
    std::mt19937 random(1);
    int accepted = 0;
    for (int round = 0; round < kRounds; ++round) {
      std::string text = seed;
      for (int i = 0; i <= round % 3; ++i) mutate(text, random);
      accepted += target(text) ? 1 : 0;
    }
    EXPECT_GT(accepted, 0);
    EXPECT_LT(accepted, kRounds);
    ++seeds;
  }
  EXPECT_GT(seeds, 0);
}

TEST(Mutations, OfSafetensorsHeadersAreReadOrRefused) {
  mutate_corpus("safetensors_header", safetensors_header);
}

TEST(Mutations, OfSafetensorsFilesComeBackOrAreRefused) {
  mutate_corpus("safetensors", safetensors);
}

TEST(Mutations, OfArchivesAreReadOrRefused) { mutate_corpus(TARE_GOLDEN "/valid", packed); }

TEST(Mutations, OfZipFilesComeBackOrAreRefused) { mutate_corpus("zip", zip); }

TEST(Mutations, OfGgufFilesAreBuiltOrRefused) { mutate_corpus("gguf", gguf); }

TEST(Mutations, OfManifestsAreReadOrRefused) { mutate_corpus("manifest", manifest); }

TEST(Mutations, OfConvertedHeadersAreReadOrRefused) { mutate_corpus("converted", converted); }

TEST(Mutations, OfQuantisedCheckpointsAreReadOrRefused) { mutate_corpus("quantised", quantised); }

TEST(Mutations, OfRecordsAreDiagnosedOrRefused) { mutate_corpus("record", records); }

TEST(Mutations, OfKvStreamsAreReadOrRefused) {
  // Version 1 is only verified, so only the others reach the decoders.
  for (const char* folder : {"/prefixes", "/prefixes-2", "/recurrent-prefixes"}) {
    mutate_corpus(std::string(TARE_GOLDEN) + folder, prefix);
  }
}

TEST(Mutations, OfArraysAreReadOrRefused) { mutate_corpus(TARE_GOLDEN "/arrays/valid", arrays); }

TEST(Mutations, OfNpyFilesAreReadOrRefused) { mutate_corpus("npy", npy); }

TEST(Mutations, OfConfigurationsAreBuiltOrRefused) { mutate_corpus("config", config); }

}  // namespace
}  // namespace tare::fuzz
