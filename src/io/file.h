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

/// A new file, written from start to end.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  /// Waits until the disk has every byte.
  void finish();

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Makes a file or a folder appear whole or not at all, and never in the place of another.
class StagedOutput {
 public:
  explicit StagedOutput(const std::filesystem::path& destination);
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  /// Removes whatever was not committed.
  ~StagedOutput();

  /// Where to create the output: inside a hidden folder beside the destination.
  [[nodiscard]] std::filesystem::path path() const { return stage_ / destination_.filename(); }
  void commit();

 private:
  void require_vacancy() const;

  std::filesystem::path destination_;
  std::filesystem::path stage_;
};

/// Creates a folder that does not exist yet.
void create_folder(const std::filesystem::path& path);

}  // namespace tare
