target_sources(tare_rooms PRIVATE bench_decode.cpp bench_matmul.cpp inspect.cpp)
