tare_add_tests(workflows bench_decode_test.cpp eval_test.cpp inspect_test.cpp)
