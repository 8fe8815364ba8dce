# The GPU's own sources, compiled as C++ against this folder's version of device/simt.cuh.
find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS context)
set(src ${PROJECT_SOURCE_DIR}/src)
set_source_files_properties(${TARE_GPU_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(tare_emulator OBJECT
  ${TARE_GPU_SOURCES} ${src}/comm/transports/nccl.cpp fibers.cpp gpu.cpp nvrtc.cpp
  tensor_cores.cpp)
target_include_directories(tare_emulator BEFORE PRIVATE .)
target_compile_options(tare_emulator PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
target_compile_definitions(tare_emulator PRIVATE TARE_CUDA_LIBRARY_DIR="")
set_source_files_properties(tensor_cores.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(tare_emulator PRIVATE tare_layers PUBLIC Boost::context fake_nccl)

# The real NCCL transport runs over a fake library. An RPATH comes before LD_LIBRARY_PATH's real one.
add_library(fake_nccl SHARED nccl.cpp)
set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_include_directories(fake_nccl BEFORE PRIVATE .)
target_link_libraries(fake_nccl PRIVATE tare_layers)
target_link_options(fake_nccl INTERFACE LINKER:--disable-new-dtags)

add_executable(emulator_tests ../comm/nccl_test.cpp)
target_link_libraries(emulator_tests PRIVATE
  device_cases tare_insides tare_emulator GTest::gtest_main)
add_test(NAME emulator COMMAND emulator_tests --gtest_filter=*Cuda*)

# libtare.so on the emulator. With this folder's lib in LD_LIBRARY_PATH, the Python package and any
# other program run `--device cuda` on it.
add_library(tare_emulated SHARED planted.cpp ${layer_objects})
target_link_libraries(tare_emulated PRIVATE tare_layers tare_gate tare_emulator)
target_link_options(tare_emulated PRIVATE LINKER:--no-undefined
  LINKER:--wrap=_ZN4tare3cpu11elementwiseERNS_3dev3CpuERKNS_15ElementwiseCallE
  LINKER:--wrap=_ZN4tare4cuda11elementwiseERNS_3dev4CudaERKNS_15ElementwiseCallE
  LINKER:--wrap=_ZN4tare4cuda9attentionERNS_3dev4CudaERKNS_13AttentionCallE
  LINKER:--wrap=_ZN4tare4cuda6sampleERNS_3dev4CudaERKNS_10SampleCallE)
set_target_properties(tare_emulated PROPERTIES OUTPUT_NAME tare LIBRARY_OUTPUT_DIRECTORY lib)
add_dependencies(tare_emulated tare-check)
add_custom_command(TARGET tare_emulated POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:tare-check> $<TARGET_FILE_DIR:tare_emulated>)

# The example of a layout. The three files that include the registry are compiled again, with one
# that has the example's folder.
set(registry_users
  ${src}/layouts/registry.cpp ${src}/kernels/matmul/cpu/matmul.cpp ${src}/kernels/matmul/cuda/matmul.cu)
set(example ${CMAKE_CURRENT_BINARY_DIR}/example)
tare_write_registry(${example} ${PROJECT_SOURCE_DIR}/examples/layout/squares)
tare_mark_simd(${registry_users})
set(others ${layer_objects} $<TARGET_OBJECTS:tare_emulator>)
list(TRANSFORM others REPLACE ".+" "$<FILTER:\\0,EXCLUDE,/(registry.cpp|c[a-z]+/matmul.c[a-z]+).o>")
add_executable(example_tests ../layouts/example_test.cpp ../kernels/harness.cpp ${registry_users}
               ${others} $<TARGET_OBJECTS:tare_ungated>)
target_include_directories(example_tests BEFORE PRIVATE ${example} ${PROJECT_SOURCE_DIR}/examples/layout .)
target_compile_options(example_tests PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_libraries(example_tests PRIVATE tare_layers Boost::context fake_nccl GTest::gtest_main)
add_test(NAME example_layout COMMAND example_tests)

set_tests_properties(emulator example_layout PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED)
