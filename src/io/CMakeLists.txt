target_sources(tare_rooms PRIVATE
  checkpoint.cpp config.cpp file.cpp safetensors.cpp safetensors_header.cpp untrusted_text.cpp)
