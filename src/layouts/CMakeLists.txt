# The registry of layouts: a line for each folder. A matrix goes to the first that takes it.
#
# The folder NAME has a pack_NAME in cpu-inl.h and in cuda.cuh, which gives `hold` the matrix in a
# type that the device's matmul can read, or returns without doing so. If its matrices are encoded,
# it also has add_NAME_formats in format.h.
set(TARE_LAYOUTS
  ggml
  scaled
  codebook
  integer
  binary
  sparse
  lossless
  dense
)
list(TRANSFORM TARE_LAYOUTS PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
tare_write_registry(${PROJECT_BINARY_DIR}/layers/layouts/src ${TARE_LAYOUTS})
