tare_add_tests(core machine_test.cpp thread_pool_test.cpp)
