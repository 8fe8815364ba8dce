#include "io/safetensors.h"

#include <fmt/ranges.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <numeric>

#include "core/files/file.h"
#include "io/checkpoint.h"
#include "support/errors.h"
#include "support/safetensors.h"
#include "support/temp_folder.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

std::string prefix(uint64_t size) { return {reinterpret_cast<const char*>(&size), sizeof size}; }

std::string file_of(const std::string& header, const std::string& data) {
  return prefix(header.size()) + header + data;
}

std::string object(std::initializer_list<std::string> entries) {
  return fmt::format("{{{}}}", fmt::join(entries, ","));
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype,
                     shape, offsets);
}

/// A file with one byte in one tensor.
std::string one_byte(std::string_view name, char value) {
  return file_of(object({entry(name, "U8", "1", "0,1")}), {value});
}

std::string bytes_in(const TensorSource& tensor) {
  std::string bytes(tensor.bytes(), '\0');
  tensor.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

int64_t files_in(const TempFolder& folder) {
  return std::distance(fs::directory_iterator(folder.path()), {});
}

TEST(Safetensors, ReadsOddAddressesEmptyAndScalarTensorsAndAnyName) {
  TempFolder folder;
  const std::string header = fmt::format(
      R"({{"__metadata__":{{"shape":"x"}},{},{},{},)"
      R"("n":{{"later":[{{"shape":[-1.5]}}],"dtype":"F4","shape":[2],"data_offsets":[5,6]}}}} )",
      entry("重み", "BF16", "1,2", "1,5"), entry("empty", "F32", "3,0", "1,1"),
      entry("scalar", "U8", "", "0,1"));
  const auto tensors = open_safetensors(folder.write("modèle/ü.st", file_of(header, "sabcdn")));
  ASSERT_EQ(tensors.size(), 4);
  EXPECT_TRUE(tensors[0].shape.empty());
  EXPECT_EQ(bytes_in(tensors[0]), "s");
  EXPECT_EQ(tensors[1].shape, (std::vector<int64_t>{3, 0}));
  EXPECT_EQ(bytes_in(tensors[1]), "");
  EXPECT_EQ(tensors[2].name, "重み");
  EXPECT_EQ(tensors[2].dtype, DType::kBF16);
  EXPECT_EQ(bytes_in(tensors[2]), "abcd");
  EXPECT_EQ(bytes_in(tensors[3]), "n");
}

TEST(Safetensors, RefusesDamagedFilesByNameAndCause) {
  const auto four_bytes = [](const std::string& entries) {
    return file_of(object({entries}), "abcd");
  };
  const std::string a = entry("a", "U8", "3", "0,3") + ",";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"},
      {"<!DOCTYPE html><html>", "not a safetensors file"},
      {prefix(~uint64_t{0}) + "{}", "the limit is 100000000"},
      {prefix(90'000'000) + "{}", "ends inside its header"},
      {file_of("[]", ""), "not a JSON object"},
      {file_of("{\"\xff\":1}", ""), "not JSON"},
      {four_bytes(entry("a", "U8", "5", "0,5")), "need 5 bytes, and it holds 4"},
      {four_bytes(entry("a", "U8", "3", "0,3")), "1 bytes after its last tensor"},
      {four_bytes(a + entry("b", "U8", "2", "2,4")), "\"b\" overlaps"},
      {four_bytes(a + entry("b", "U8", "0", "4,4")), "gap"},
      {four_bytes(a + entry("a", "U8", "1", "3,4")), "twice"},
      {four_bytes(entry("a", "F32", "2", "0,4")), "F32 [2], which does not fit"},
      {four_bytes(entry("a", "U8", "4", "4,0")), "does not fit"},
      {four_bytes(entry("a", "F4", "9", "0,4")), "does not fit"},
      {four_bytes(entry("a", "U8", "4294967296,4294967296", "0,0")), "overflows"},
      {four_bytes(entry("a", "U8", "4", "0,18446744073709551615")), "overflows"},
      {four_bytes(entry("a", "U8", "-4", "0,4")), "list of sizes"},
      {four_bytes(entry("a", "U8", "[4]", "0,4")), "list of sizes"},
      {four_bytes(entry("a", "U8", "4", "4")), "two data_offsets"},
      {four_bytes(entry("line\\nbreak", "Q4_K", "4", "0,4")), "unknown dtype \"Q4_K\""},
      {four_bytes(entry("a", "U8", fmt::format("{}", fmt::join(std::vector(65, 1), ",")), "0,1")),
       "more than 64"},
      {four_bytes(R"("a":{"x":)" + std::string(100'000, '[')), "nested"},
      {four_bytes(R"("__metadata__":{"x":1})"), "only strings"},
  };
  TempFolder folder;
  for (const auto& [bytes, cause] : cases) {
    const fs::path file = folder.write("bad.safetensors", bytes);
    EXPECT_TRUE(fails_with([&] { open_safetensors(file); }, {file.string(), cause})) << cause;
  }
}

TEST(Safetensors, ReportsAFileThatShrinksWhileItIsOpen) {
  TempFolder folder;
  const fs::path file = folder.write("a", one_byte("a", 'x'));
  const auto tensors = open_safetensors(file);
  fs::resize_file(file, 8);
  EXPECT_TRUE(fails_with([&] { bytes_in(tensors[0]); }, {file.string(), "truncated"}));
}

TEST(Safetensors, DoesNotWaitOnAPipe) {
  TempFolder folder;
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(fails_with([&] { open_safetensors(folder.path() / "pipe"); }, {"regular file"}));
}

TEST(Safetensors, ReadsPastFourGigabytes) {
  TempFolder folder;
  const std::string header = object({entry("hole", "U8", "5000000000", "0,5000000000"),
                                     entry("last", "U8", "1", "5000000000,5000000001")});
  const fs::path file = folder.write("sparse", file_of(header, ""));
  fs::resize_file(file, fs::file_size(file) + 5'000'000'000);
  std::ofstream(file, std::ios::app) << 'z';
  EXPECT_EQ(bytes_in(open_safetensors(file).at(1)), "z");
}

TEST(Safetensors, WritesWhatItReadsAndNeverOverwrites) {
  std::vector<float> values(size_t{700} * 1001);
  std::iota(values.begin(), values.end(), 0.0F);
  const auto bytes = std::as_bytes(std::span(values));
  const std::vector tensors = {view_of("z \"é\"", DType::kF32, {700, 1001}, bytes),
                               view_of("empty", DType::kF16, {0, 2}, {}),
                               view_of("scalar", DType::kI64, {}, bytes.last(8))};
  TempFolder folder;
  const fs::path file = folder.path() / "out";
  write_safetensors(file, tensors, {{"format", "pt"}});
  EXPECT_TRUE(fails_with([&] { write_safetensors(file, {}); }, {"already exists"}));

  const auto read = open_safetensors(file);
  ASSERT_EQ(read.size(), tensors.size());
  for (size_t i = 0; i < read.size(); ++i) {
    EXPECT_EQ(read[i].name, tensors[i].name);
    EXPECT_EQ(read[i].shape, tensors[i].shape);
    EXPECT_TRUE(bytes_in(read[i]) == bytes_in(tensors[i]));
  }
  EXPECT_EQ(files_in(folder), 1);
}

TEST(Safetensors, LeavesNothingAfterAFailedWrite) {
  TempFolder folder;
  const std::vector<TensorSource> tensors = {
      {"a", DType::kU8, {1}, [](int64_t, std::span<std::byte>) { throw Error("lost"); }}};
  EXPECT_TRUE(fails_with([&] { write_safetensors(folder.path() / "out", tensors); }, {"lost"}));
  EXPECT_EQ(files_in(folder), 0);
}

TEST(StagedOutput, YieldsToAFileThatAppearsMeanwhile) {
  TempFolder folder;
  StagedOutput staged(folder.path() / "out");
  OutputFile(staged.path()).finish();
  const fs::path theirs = folder.write("out", "theirs");
  EXPECT_TRUE(fails_with([&] { staged.commit(); }, {"already exists"}));
  EXPECT_EQ(fs::file_size(theirs), 6);
}

class CheckpointFolder : public testing::Test {
 protected:
  void write_index(std::string_view weight_map) {
    folder.write("model.safetensors.index.json", fmt::format(R"({{"weight_map":{}}})", weight_map));
  }

  /// "name=bytes " for each tensor.
  [[nodiscard]] std::string contents() const {
    std::string text;
    for (const auto& [name, tensor] : open_checkpoint(folder.path()).tensors) {
      text += name + "=" + bytes_in(tensor) + " ";
    }
    return text;
  }

  [[nodiscard]] testing::AssertionResult is_refused(std::string_view cause) const {
    return fails_with([&] { open_checkpoint(folder.path()); }, {folder.path().string(), cause});
  }

  TempFolder folder;
};

TEST_F(CheckpointFolder, LoadsWhatTheIndexListsThroughLinksAndPastStrays) {
  TempFolder blobs;
  fs::create_symlink(blobs.write("5f3a", one_byte("a", '1')), folder.path() / "one.safetensors");
  folder.write("two.safetensors",
               file_of(object({entry("a", "U8", "1", "0,1"), entry("b", "U8", "1", "1,2")}), "x2"));
  folder.write("consolidated.safetensors", "never opened");
  folder.write("model.safetensors", one_byte("a", 'x'));
  write_index(R"({"a": "one.safetensors", "b": "two.safetensors"})");
  EXPECT_EQ(contents(), "a=1 b=2 ");
  EXPECT_EQ(open_checkpoint(folder.path()).notes.size(), 1);
}

TEST_F(CheckpointFolder, PassesOverAnIndexWhoseShardsWereReplacedByOneFile) {
  write_index(R"({"a": "gone.safetensors"})");
  EXPECT_TRUE(is_refused("gone.safetensors: No such file"));
  folder.write("model.safetensors", one_byte("a", '1'));
  EXPECT_EQ(contents(), "a=1 ");
}

TEST_F(CheckpointFolder, RefusesAnIndexThatLeadsOutside) {
  TempFolder outside;
  const fs::path file = outside.write("x", one_byte("a", '1'));
  const fs::path relative = file.lexically_relative(folder.path());
  for (const fs::path& name : {file, relative, "sub/.." / relative, fs::path("x\\u0000y")}) {
    write_index(fmt::format(R"({{"a": "{}"}})", name.string()));
    EXPECT_TRUE(is_refused("must lie inside the folder"));
  }
}

TEST_F(CheckpointFolder, RefusesAnIndexThatIsWrong) {
  folder.write("one.safetensors", one_byte("a", '1'));
  write_index(R"({"b": "one.safetensors"})");
  EXPECT_TRUE(is_refused("one.safetensors lacks \"b\""));
  write_index("{}");
  EXPECT_TRUE(is_refused("weight_map"));
}

TEST_F(CheckpointFolder, WithoutAnIndexTakesOnlyAnUnambiguousSafetensorsFile) {
  EXPECT_TRUE(is_refused("neither model.safetensors nor"));
  folder.write("q4.gguf", "GGUF");
  EXPECT_TRUE(is_refused("q4.gguf is GGUF: give the file"));
  folder.write("pytorch_model.bin", "PK");
  EXPECT_TRUE(is_refused("pytorch_model.bin is a pickle"));
  folder.write("unet.safetensors", one_byte("a", '1'));
  folder.write("._unet.safetensors", "what macOS adds");
  EXPECT_EQ(contents(), "a=1 ");
  folder.write("vae.safetensors", one_byte("a", '2'));
  EXPECT_TRUE(is_refused("2 safetensors files"));
  folder.write("model.safetensors", one_byte("a", '3'));
  EXPECT_EQ(contents(), "a=3 ");
}

}  // namespace
}  // namespace tare
