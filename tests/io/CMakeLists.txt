tare_add_tests(io archive_test.cpp config_test.cpp safetensors_test.cpp)
target_compile_definitions(io_tests PRIVATE TARE_GOLDEN="${PROJECT_SOURCE_DIR}/tests/golden")
