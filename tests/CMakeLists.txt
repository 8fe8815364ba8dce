find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Optimising the tests themselves takes longer than it saves.
add_compile_options(-O0)

# Tare's insides, for programs that go without the self-check. They still need a GPU's code.
add_library(tare_ungated OBJECT support/ungated.cpp)
target_link_libraries(tare_ungated PRIVATE tare_device)
set_property(TARGET tare_layers PROPERTY
             INTERFACE_COMPILE_DEFINITIONS TARE_GOLDEN="${CMAKE_CURRENT_SOURCE_DIR}/golden")
get_target_property(layer_objects tare_layers OBJECTS)
add_library(tare_insides INTERFACE)
target_sources(tare_insides INTERFACE ${layer_objects} $<TARGET_OBJECTS:tare_ungated>)
target_link_libraries(tare_insides INTERFACE tare_layers)
include_directories(.)

# Makes the program NAME_tests of these sources.
function(tare_add_tests name)
  add_library(${name}_cases OBJECT ${ARGN})
  target_link_libraries(${name}_cases PUBLIC tare_layers GTest::gmock rapidcheck)
  tare_unite(${name}_cases)
  add_executable(${name}_tests)
  target_link_libraries(${name}_tests PRIVATE ${name}_cases tare_insides tare_gpu GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

# The tests that run on every device. `device_tests` skips the GPU's if there is none, and
# `emulator_tests` runs those on the CUDA emulator.
file(GLOB on_devices CONFIGURE_DEPENDS kernels/*.cpp compiler/*.cpp)
list(APPEND on_devices comm/codec_test.cpp comm/collectives_test.cpp train/packer_test.cpp)
set(of_models same_tokens offload parallel prefix)
list(TRANSFORM of_models REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/llm/\\0_test.cpp")
tare_add_tests(device ${on_devices} ${of_models})

foreach(layer core io llm tools)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*_test.cpp)
  list(REMOVE_ITEM sources ${of_models})
  tare_add_tests(${layer} ${sources})
endforeach()
tare_add_tests(record comm/diagnosis_test.cpp comm/recorder_test.cpp)
tare_add_tests(train train/planners_test.cpp)
add_subdirectory(fuzz)
add_subdirectory(emulator)

# One real job for each class of fault, and a healthy one.
add_executable(faults comm/faults.cpp)
target_link_libraries(faults PRIVATE tare::tare fmt::fmt)
add_test(NAME faults COMMAND faults 0 1)
set_tests_properties(faults PROPERTIES RUN_SERIAL ON)

# For tools/gpu-check.
add_executable(nccl_check comm/nccl_check.cpp)
target_link_libraries(nccl_check PRIVATE tare_insides tare_gpu)
