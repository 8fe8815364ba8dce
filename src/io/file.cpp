#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(const char* action, const fs::path& path) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} {}: {}", action, path.string(), cause);
}

}  // namespace

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_with_errno("open", path_);
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("{} is not a regular file", path_.string());
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("read", path_);
    if (count == 0) fail("{} was truncated while it was being read", path_.string());
    into = into.subspan(count);
    offset += count;
  }
}

std::string InputFile::read_string(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno("create", path_);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with_errno("write", path_);
    bytes = bytes.subspan(count);
  }
}

void OutputFile::finish() {
  if (fsync(descriptor_) != 0) fail_with_errno("write", path_);
}

StagedOutput::StagedOutput(const fs::path& destination)
    : destination_(destination.has_filename() ? destination : destination.parent_path()) {
  require_vacancy();
  std::string pattern = destination_.parent_path() / ".tare-partial-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail_with_errno("create", destination_);
  stage_ = pattern;
}

StagedOutput::~StagedOutput() {
  std::error_code ignored;
  fs::remove_all(stage_, ignored);
}

void StagedOutput::commit() {
  const fs::path staged = path();
  if (renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, destination_.c_str(), RENAME_NOREPLACE) == 0) {
    return;
  }
  require_vacancy();
  // Network file systems do not know RENAME_NOREPLACE.
  if (std::rename(staged.c_str(), destination_.c_str()) != 0) {
    fail_with_errno("create", destination_);
  }
}

void StagedOutput::require_vacancy() const {
  if (is_present(destination_)) fail("{} already exists", destination_.string());
}

void create_folder(const fs::path& path) {
  if (mkdir(path.c_str(), 0777) != 0) fail_with_errno("create", path);
}

}  // namespace tare
