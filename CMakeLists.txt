cmake_minimum_required(VERSION 3.24)
project(tare VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A runtime for large models that moves fewer bytes")

option(TARE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TARE_CUDA "Build the CUDA kernels if nvcc is found" ON)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

add_subdirectory(src)
if(TARE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
