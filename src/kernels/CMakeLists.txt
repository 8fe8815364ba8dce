target_sources(tare_rooms PRIVATE backend.cpp cpu/backend.cpp)

# Compiled once for each SIMD target: AVX-512, AVX2 and SSSE3 on x86, NEON on Arm. The layouts need
# vectors of a size known when compiling, and a byte shuffle.
set(simd_sources cpu/attention.cpp cpu/matmul.cpp cpu/rows.cpp cpu/sample.cpp)
target_sources(tare_rooms PRIVATE ${simd_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(simd_options -mssse3 "-DHWY_DISABLED_TARGETS=(~(HWY_SSSE3|HWY_AVX2|HWY_AVX3))")
else()
  set(simd_options -march=armv8-a+crypto -DHWY_COMPILE_ONLY_STATIC)
endif()
set_source_files_properties(${simd_sources} TARGET_DIRECTORY tare_rooms
                            PROPERTIES COMPILE_OPTIONS "${simd_options}")

add_library(tare_gpu STATIC cuda/absent.cpp)
target_link_libraries(tare_gpu PRIVATE tare_settings)
