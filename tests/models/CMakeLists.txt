tare_add_tests(models model_test.cpp)
