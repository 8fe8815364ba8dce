// Reading and writing files. Every failure throws, and names the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace tare {

/// Whether anything has this name, even a link that leads nowhere.
bool is_present(const std::filesystem::path& path);

/// A regular file, read by position. Unlike a mapping, it adds nothing to the memory of the
/// process, and a file that shrinks is an error rather than a signal.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] int64_t size() const { return size_; }
  /// Fills all of `into`. Several threads may call it at once.
  void read(int64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] std::string read_string(int64_t offset, int64_t bytes) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t size_ = 0;
};

/// Those of a file or folder, and writable by its owner. What is made from it is no less private.
std::filesystem::perms permissions_of(const std::filesystem::path& path);

/// A new file.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path,
                      std::filesystem::perms permissions = std::filesystem::perms{0666});
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  /// After what this call wrote before.
  void write(std::span<const std::byte> bytes);
  /// Several threads may call it at once.
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  /// Waits until the disk has every byte.
  void finish();

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t appended_ = 0;
};

/// Makes a file or a folder appear whole or not at all.
class StagedOutput {
 public:
  static constexpr const char* kPrefix = ".tare-partial-";

  /// With `replace`, a file takes the place of one that exists, and a folder's files take the
  /// places of their namesakes in one that exists. Without it, the destination must not exist.
  explicit StagedOutput(const std::filesystem::path& destination, bool replace = false);
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  /// Removes whatever was not committed.
  ~StagedOutput();

  /// Where to create the output: inside a hidden folder, on the destination's file system.
  [[nodiscard]] std::filesystem::path path() const { return stage_ / name_; }
  void commit();

 private:
  void require_vacancy() const;
  void merge() const;

  std::filesystem::path destination_;
  bool replace_;
  bool merges_ = false;
  std::filesystem::path stage_;
  std::filesystem::path name_;
};

/// Writes a file of the user's cache atomically, in place of any older one, and makes its folders.
void write_cached(const std::filesystem::path& file, std::span<const std::byte> bytes);

/// Creates a folder that does not exist yet.
void create_folder(const std::filesystem::path& path,
                   std::filesystem::perms permissions = std::filesystem::perms::all);

}  // namespace tare
