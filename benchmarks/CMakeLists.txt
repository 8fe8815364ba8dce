add_executable(bench_decode decode.cpp)
target_link_libraries(bench_decode PRIVATE tare::tare fmt::fmt-header-only)
