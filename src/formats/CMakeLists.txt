target_sources(tare_rooms PRIVATE lossless/panels.cpp)
