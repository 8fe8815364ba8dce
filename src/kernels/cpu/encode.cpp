// Encodes the KV pages that a step has filled.
#include "formats/kv/encode.h"

#include "kernels/cpu/cache.h"
#include "kernels/cpu/kernels.h"

namespace tare::cpu {
namespace {

/// Widens an exact head into [column][row], with its padding.
template <class T>
void read_columns(const T* exact, int head_size, const kv::Head& head, float* columns) {
  for (int element = 0; element < head.size; ++element) {
    for (int token = 0; token < kPageTokens; ++token) {
      columns[head.has_keys() ? element * kPageTokens + token : token * head.size + element] =
          element < head_size ? widen(exact[index_in_head<T>(head.part, token, element)]) : 0;
    }
  }
}

}  // namespace

void encode(Workers& workers, const EncodeCall& call) {
  std::vector<int> rows;
  for (int row = 0; row < call.tokens; ++row) {
    if (ends_coded_page(call.places[row].position)) rows.push_back(row);
  }
  if (rows.empty()) return;
  const int heads = call.keys.heads;
  workers.pool.run(static_cast<int>(rows.size()) * heads * 2, [&](int task, int worker) {
    const int row = rows[task / 2 / heads];
    const int kv_head = task / 2 % heads;
    const auto part = static_cast<kv::Part>(task % 2);
    const Cache& cache = part == kv::Part::kKeys ? call.keys : call.values;
    const int index = call.places[row].position / kPageTokens;
    const kv::Head head =
        call.coded.head(cache, part, call.coded.places[row].pages[index], kv_head);
    float* columns = workers.scratch(worker, head_elements(cache));
    with_type(cache.dtype, [&]<class T>(T) {
      read_columns(head_in_page<T>(cache, call.places[row].pages[index], kv_head), cache.head_size,
                   head, columns);
    });
    const auto at = [columns, stride = head.rows()](int i, int j) {
      return columns[j * stride + i];
    };
    for (int first = 0; first < head.columns(); first += kv::kStripColumns) {
      kv::encode_strip<kv::OneThread>(head, first, at);
    }
  });
}

}  // namespace tare::cpu
