tare_add_tests(workflows inspect_test.cpp)
