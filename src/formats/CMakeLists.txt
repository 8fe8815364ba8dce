target_sources(tare_rooms PRIVATE lossless/panels.cpp
  scaled/panels.cpp scaled/row.cpp scaled/strips.cpp
  archive/checksum.cpp archive/chunk.cpp archive/huffman.cpp archive/plane.cpp)
target_sources(tare_rooms PRIVATE encodings.cpp random_matrix.cpp recode.cpp
  binary/binarise.cpp kv/codebook.cpp sparse/prune.cpp)
target_sources(tare_rooms PRIVATE prefix/channels.cpp prefix/coded_head.cpp prefix/frame.cpp
  prefix/header.cpp prefix/quantiser.cpp prefix/stream.cpp)
