tare_add_tests(record diagnosis_test.cpp recorder_test.cpp)
