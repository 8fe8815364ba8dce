#include "device/jit.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <sstream>

#include "core/ending.h"
#include "core/error.h"
#include "core/files/cache.h"
#include "core/files/file.h"
#include "core/hash.h"
#include "core/machine.h"
#include "device/cpu.h"

namespace tare::dev {
namespace {

namespace fs = std::filesystem;

/// The program that $CXX names, or else the first of the usual ones on the PATH.
fs::path find_compiler() {
  const char* chosen = secure_getenv("CXX");
  const char* path = secure_getenv("PATH");
  const bool is_chosen = chosen != nullptr && *chosen != 0;
  for (const fs::path name :
       is_chosen ? std::vector{chosen} : std::vector{"c++", "g++", "clang++"}) {
    std::istringstream folders(name.has_parent_path() ? "." : path != nullptr ? path : "");
    for (std::string folder; std::getline(folders, folder, ':');) {
      const fs::path program = folder / name;
      if (!folder.empty() && access(program.c_str(), X_OK) == 0 && !is_folder(program))
        return program;
    }
  }
  fail(ErrorKind::kSystem, "generated kernels need a C++ compiler, and {}: install g++ or clang++",
       is_chosen ? fmt::format("CXX is '{}', which is no program", chosen) : "the PATH has none");
}

/// The cache's folder for kernels, which is for this user alone. Empty if it cannot be made, or if
/// others own it or may use it.
fs::path kernel_folder() {
  fs::path path = cache_folder();
  if (path.empty()) return {};
  std::error_code ignored;
  fs::create_directories(path, ignored);
  path /= "kernels";
  struct stat status {};
  if ((mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) || lstat(path.c_str(), &status) != 0)
    return {};
  const bool is_private = status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
  return S_ISDIR(status.st_mode) && is_private ? path : "";
}

/// A new folder that only this user can enter. It is removed with all that it holds.
class PrivateFolder {
 public:
  /// The cache comes first, since temporary folders often forbid programs.
  PrivateFolder() {
    std::error_code ignored;
    for (const fs::path& parent : {kernel_folder(), fs::temp_directory_path(ignored)}) {
      std::string name = parent / "tare-XXXXXX";
      if (parent.empty() || mkdtemp(name.data()) == nullptr) continue;
      path = name;
      return;
    }
    fail(ErrorKind::kSystem, "there is no folder in which to compile kernels: set TARE_CACHE");
  }
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path write(const std::string& name,
                 const std::string& contents) const {  // NOLINT(modernize-use-nodiscard)
    if (!(std::ofstream(path / name) << contents << std::flush))
      fail_with_errno("write", path / name);
    return path / name;
  }

  [[nodiscard]] std::string read(const char* name) const {
    const InputFile file(path / name);
    return file.read_string(0, file.size());
  }

  fs::path path;
};

/// No shell is involved, and the command has nothing that depends on the source.
std::string compile_library(const fs::path& compiler, const std::string& source,
                            std::vector<std::string> command) {
  const PrivateFolder folder;
  command.insert(command.begin(), compiler);
  command.insert(command.end(),
                 {folder.write("kernel.cpp", source), "-o", folder.path / "kernel.so"});
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  pid_t child = 0;
  int error = posix_spawn_file_actions_init(&actions);
  if (error == 0) {
    error = posix_spawn_file_actions_addopen(&actions, STDERR_FILENO,
                                             folder.write("log", "").c_str(), O_WRONLY, 0);
    if (error == 0)
      error = posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    if (error == 0) error = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
  }
  if (error != 0) {
    fail(ErrorKind::kSystem, "cannot start {}: {}", compiler.string(),
         std::generic_category().message(error));
  }
  // If the program ignores SIGCHLD, the wait fails at the child's end, and only the file tells.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status == 0 && is_present(folder.path / "kernel.so")) return folder.read("kernel.so");
  std::istringstream log(folder.read("log"));
  std::string complaint;
  while (std::getline(log, complaint) && complaint.find("error") == std::string::npos) {
  }
  fail(ErrorKind::kSystem,
       "{} could not compile a generated kernel, which needs GCC 11 or Clang 12{}{}",
       compiler.string(), complaint.empty() ? "" : ": ", complaint);
}

std::vector<std::string> simd_flags() {
  if (vector_bytes() == 64) return {"-march=x86-64-v4"};
  if (vector_bytes() == 32) return {"-march=x86-64-v3"};
  return {};
}

GeneratedKernel load_cpu_kernel(const std::string& source) {
  using Entry = void(const int64_t* arguments, int64_t task, float* scratch);
  auto* entry = reinterpret_cast<Entry*>(load_host_symbol(source, simd_flags(), "kernel"));
  return [entry](Device& device, std::span<const int64_t> arguments, int64_t scratch_bytes) {
    auto& cpu = static_cast<Cpu&>(device);
    cpu.pool.run(static_cast<int>(arguments[0]), [&](int task, int worker) {
      entry(arguments.data(), task, cpu.scratch(worker, ceil_div(scratch_bytes, int64_t{4})));
    });
  };
}

/// Global, as the process's libraries are.
struct LoadedKernels {
  ForkSafeMutex mutex;
  std::map<std::pair<std::string, uint64_t>, GeneratedKernel> by_device_and_source;
};

}  // namespace

int vector_bytes() { return simd_target() == "AVX-512" ? 64 : simd_target() == "AVX2" ? 32 : 16; }

std::string cached_code(const std::string& key, const std::function<std::string()>& compile) {
  if (kernel_folder().empty()) return compile();
  const CacheEntry entry("kernels", key);
  if (auto code = entry.read()) return std::move(*code);
  std::string code = compile();
  entry.write_if_possible(code);
  return code;
}

void* load_host_symbol(const std::string& source, const std::vector<std::string>& flags,
                       const char* name) {
  // Products and sums are rounded apart, as PyTorch's are. The process has the C library already.
  std::vector<std::string> all = {"-std=c++17",
                                  "-O2",
                                  "-fno-tree-vectorize",
                                  "-ffp-contract=off",
                                  "-fno-math-errno",
                                  "-fwrapv",
                                  "-fno-strict-aliasing",
                                  "-fno-exceptions",
                                  "-w",
                                  "-pipe",
                                  "-fPIC",
                                  "-shared",
                                  "-nostdlib"};
  all.insert(all.end(), flags.begin(), flags.end());
  const fs::path compiler = find_compiler();
  struct stat status {};
  if (stat(compiler.c_str(), &status) != 0) fail_with_errno("open", compiler);
  const std::string key =
      fmt::format("{} {} {}\n{}\n{}\n{}", compiler.string(), status.st_size, status.st_mtime,
                  fmt::join(all, " "), processor_name(), source);
  const std::string code = cached_code(key, [&] { return compile_library(compiler, source, all); });
  // What is loaded is a copy of the bytes that were checked, under a name that no other library
  // had.
  const PrivateFolder folder;
  void* library = dlopen(folder.write(fmt::format("{:016x}.so", checksum(key)), code).c_str(),
                         RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) fail(ErrorKind::kSystem, "cannot load a generated kernel: {}", dlerror());
  return symbol;
}

std::vector<GeneratedKernel> load_kernels(const Device& device,
                                          const std::vector<std::string>& sources) {
  static auto& loaded = *new LoadedKernels;
  const std::string model = device.is_gpu() ? device.model() : std::string(simd_target());
  const std::scoped_lock lock(loaded.mutex);
  std::vector<GeneratedKernel*> all;
  std::vector<size_t> missing;
  for (const std::string& source : sources) {
    GeneratedKernel* kernel = &loaded.by_device_and_source[{model, checksum(source)}];
    if (!*kernel && std::ranges::count(all, kernel) == 0) missing.push_back(all.size());
    all.push_back(kernel);
  }
  if (const auto count = static_cast<int>(missing.size()); count > 0) {
    ThreadPool(std::min(count, available_cores())).run(count, [&](int i, int) {
      const std::string& source = sources[missing[i]];
      *all[missing[i]] =
          device.is_gpu() ? cuda::load_kernel(device, source) : load_cpu_kernel(source);
    });
  }
  std::vector<GeneratedKernel> kernels(all.size());
  std::ranges::transform(all, kernels.begin(),
                         [](const GeneratedKernel* kernel) { return *kernel; });
  return kernels;
}

}  // namespace tare::dev
