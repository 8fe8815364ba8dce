tare_add_tests(fuzz mutation_test.cpp targets.cpp)
target_compile_definitions(fuzz_tests PRIVATE TARE_FUZZ_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus"
                                              TARE_GOLDEN="${PROJECT_SOURCE_DIR}/tests/golden")

option(TARE_FUZZ "Build libFuzzer programs, which need Clang" OFF)
if(TARE_FUZZ)
  get_target_property(sources tare_rooms SOURCES)
  list(FILTER sources INCLUDE REGEX "/src/(core/|formats/(archive/|encodings)|io/|models/|graph/graph)")
  add_library(tare_fuzzed STATIC ${sources} targets.cpp)
  get_source_file_property(simd_options ../../src/formats/archive/kernels.cpp
                           TARGET_DIRECTORY tare_rooms COMPILE_OPTIONS)
  set_source_files_properties(../../src/formats/archive/kernels.cpp
                              PROPERTIES COMPILE_OPTIONS "${simd_options}")
  set(sanitize -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(tare_fuzzed PRIVATE -O1 -g1 ${sanitize})
  target_include_directories(tare_fuzzed PUBLIC ..)
  target_link_libraries(tare_fuzzed PUBLIC tare_settings ${sanitize})
  foreach(target config converted packed safetensors safetensors_header)
    add_executable(fuzz_${target} libfuzzer.cpp)
    target_compile_definitions(fuzz_${target} PRIVATE TARE_FUZZ_TARGET=${target})
    target_link_libraries(fuzz_${target} PRIVATE tare_fuzzed)
  endforeach()
endif()
