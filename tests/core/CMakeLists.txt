tare_add_tests(core machine_test.cpp)
