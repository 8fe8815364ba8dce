tare_add_tests(workflows bench_decode_test.cpp inspect_test.cpp)
