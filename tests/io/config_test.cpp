#include "io/config.h"

#include <gtest/gtest.h>

#include "support/errors.h"
#include "support/temp_folder.h"

namespace tare {
namespace {

Config parse(std::string_view text) { return Config::parse(text, "c.json"); }

TEST(Config, ReadsFilesAsEditorsAndPythonSaveThem) {
  const Config config = parse(
      "\xef\xbb\xbf{\r\n\"size\": 4096.0,\r\n\"limit\": [-Infinity, NaN], \"cap\": Infinity,\r\n"
      R"("name": "NaN \" Infinity [\\", "end": 2})");
  EXPECT_EQ(config.integer("size", {1, 5000}), 4096);
  EXPECT_EQ(config.text("name"), R"(NaN " Infinity [\)");
  EXPECT_EQ(config.integers("end"), std::vector{2});
  EXPECT_TRUE(fails_with([&] { return config.number("cap", {0, 1e9}); }, {"cap", "Infinity"}));
}

TEST(Config, TakesDefaultsForAbsentKeysButNotForNulls) {
  const Config config =
      parse(R"({"a": null, "b": 1})").with_defaults(parse(R"({"a": 2, "b": 2, "c": 2})"));
  EXPECT_FALSE(config.has("a"));
  EXPECT_EQ(config.integer("b", {0, 9}), 1);
  EXPECT_EQ(config.integer("c", {0, 9}), 2);
}

TEST(Config, NamesTheFileTheKeyAndTheValue) {
  const Config inner =
      parse(R"({"outer": {"n": 2.5, "big": 1e30, "s": "a\nb", "l": [1, "x"]}})").child("outer");
  EXPECT_TRUE(fails_with(
      [&] {
        return inner.integer("n", {1, 9});
      },
      {R"(c.json: "outer.n" is 2.5, but it must be a whole number from 1 to 9)"}));
  EXPECT_TRUE(fails_with([&] { return inner.integer("big", {1, 9}); }, {"1e+30"}));
  EXPECT_TRUE(fails_with([&] { return inner.integer("m", {1, 9}); }, {"outer.m", "missing"}));
  EXPECT_TRUE(fails_with([&] { return inner.flag("s"); }, {R"("a\nb")", "true or false"}));
  EXPECT_TRUE(fails_with([&] { return inner.text("n"); }, {"a string"}));
  EXPECT_TRUE(fails_with([&] { return inner.child("l"); }, {"an object"}));
  EXPECT_TRUE(fails_with([&] { return inner.integers("l"); }, {"outer.l"}));
  EXPECT_TRUE(fails_with([&] { return inner.texts("l"); }, {"outer.l"}));
}

TEST(Config, RefusesWhatIsNotASmallJsonObject) {
  EXPECT_TRUE(fails_with([] { parse("{\n\"a\": 1,\n}"); }, {"c.json is not JSON", "line 3"}));
  EXPECT_TRUE(fails_with([] { parse(""); }, {"c.json is not JSON"}));
  EXPECT_TRUE(fails_with([] { parse("\xff\xfe{"); }, {"UTF-8"}));
  EXPECT_TRUE(fails_with([] { parse("[1]"); }, {"not a JSON object"}));
  EXPECT_TRUE(fails_with([] { parse("version https://git-lfs.github.com"); }, {"git lfs pull"}));
  EXPECT_TRUE(fails_with([] { parse(std::string(1'000'000, '[')); }, {"nested more than 64"}));

  TempFolder folder;
  const auto file = folder.write("big.json", "{}");
  std::filesystem::resize_file(file, Config::kMaxBytes + 1);
  EXPECT_TRUE(fails_with([&] { Config::read(file); }, {"big.json", "limit"}));
}

}  // namespace
}  // namespace tare
