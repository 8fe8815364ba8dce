target_sources(tare_rooms PRIVATE bench_decode.cpp inspect.cpp)
