#include "kernels/cuda/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include "core/error.h"

namespace tare::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

/// It stays loaded for good: CUDA libraries do not survive being unloaded.
void* load_library() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  for (const std::string& path : {name, fmt::format("{}/{}", TARE_CUDA_LIBRARY_DIR, name)}) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  fail("{} was not found", name);
}

template <class Function>
Function* find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail("cuBLASLt has no function {}", name);
  return reinterpret_cast<Function*>(symbol);
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed with status {}", int{status});
}

cudaDataType_t type_of(const Rows& rows) {
  if (rows.dtype == DType::kF32) return CUDA_R_32F;
  return rows.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

struct Blas::State {
  Gpu& gpu;
  void* library = load_library();
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member
#define TARE_FIND(function) \
  decltype(::function)* function = find<decltype(::function)>(library, #function)
  TARE_FIND(cublasLtCreate);
  TARE_FIND(cublasLtDestroy);
  TARE_FIND(cublasLtMatmul);
  TARE_FIND(cublasLtMatmulAlgoGetHeuristic);
  TARE_FIND(cublasLtMatmulDescInit_internal);
  TARE_FIND(cublasLtMatmulDescSetAttribute);
  TARE_FIND(cublasLtMatmulPreferenceInit_internal);
  TARE_FIND(cublasLtMatmulPreferenceSetAttribute);
  TARE_FIND(cublasLtMatrixLayoutInit_internal);
#undef TARE_FIND
  // NOLINTEND(bugprone-macro-parentheses)
  Buffer workspace = gpu.allocate(kWorkspaceBytes);
  cublasLtHandle_t handle = nullptr;

  /// The library's matrices go column by column, so it sees each of ours transposed.
  [[nodiscard]] cublasLtMatrixLayoutOpaque_t layout_of(const Rows& rows) const {
    cublasLtMatrixLayoutOpaque_t layout{};
    check(cublasLtMatrixLayoutInit_internal(&layout, sizeof layout, type_of(rows), rows.width,
                                            rows.count, rows.stride));
    return layout;
  }
};

Blas::Blas(Gpu& gpu) : state_(new State{gpu}) { check(state_->cublasLtCreate(&state_->handle)); }

Blas::~Blas() { state_->cublasLtDestroy(state_->handle); }

std::vector<std::function<void()>> Blas::algorithms(const Gemm& gemm, int count) {
  const State& lt = *state_;
  cublasLtMatmulDescOpaque_t operation{};
  check(lt.cublasLtMatmulDescInit_internal(&operation, sizeof operation, CUBLAS_COMPUTE_32F,
                                           CUDA_R_32F));
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check(lt.cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                          sizeof transposed));
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(lt.cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference));
  check(lt.cublasLtMatmulPreferenceSetAttribute(&preference,
                                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                &kWorkspaceBytes, sizeof kWorkspaceBytes));
  // Rows are aligned to 64 elements, and the library would assume 256 bytes.
  const uint32_t alignment = 128;
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    check(lt.cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &alignment,
                                                  sizeof alignment));
  }

  const float beta = gemm.addend.data != nullptr ? 1 : 0;
  const Rows addend = beta != 0 ? gemm.addend : gemm.out;
  auto a = lt.layout_of(gemm.weights);
  auto b = lt.layout_of(gemm.x);
  auto c = lt.layout_of(addend);
  auto d = lt.layout_of(gemm.out);
  std::vector<cublasLtMatmulHeuristicResult_t> found(count);
  check(lt.cublasLtMatmulAlgoGetHeuristic(lt.handle, &operation, &a, &b, &c, &d, &preference, count,
                                          found.data(), &count));
  if (count == 0) {
    fail("cuBLASLt cannot multiply {} rows by a {} x {} matrix", gemm.x.count, gemm.weights.count,
         gemm.weights.width);
  }
  std::vector<std::function<void()>> launches;
  for (const auto& result : std::span(found).first(count)) {
    launches.emplace_back([=, &lt, algorithm = result.algo]() mutable {
      const float alpha = 1;
      check(lt.cublasLtMatmul(lt.handle, &operation, &alpha, gemm.weights.data, &a, gemm.x.data, &b,
                              &beta, addend.data, &c, gemm.out.data, &d, &algorithm,
                              lt.workspace.as(), kWorkspaceBytes, lt.gpu.stream.get()));
    });
  }
  return launches;
}

}  // namespace tare::cuda
