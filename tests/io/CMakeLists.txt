tare_add_tests(io config_test.cpp safetensors_test.cpp)
