// Projections that llama.cpp's converter may join, and that transformers has apart.
#pragma once

#include "io/gguf/architectures.h"

namespace tare::gguf {

/// The file's tensors, with each joined one cut into those that GGUF would have in its place. One
/// of the wrong shape is left whole.
TensorMap separate_projections(const File& file, int traits);

/// gpt-oss has each gate's row beside its value's, and llama.cpp's converter takes them apart.
void interleave_gates(File& file);

}  // namespace tare::gguf
