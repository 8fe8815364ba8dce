# Libraries come from the system if it has them, and otherwise from a pinned download, which is
# linked statically. Without a network, put the archives in a folder and name it in TARE_ARCHIVES.
include(FetchContent)
set(TARE_ARCHIVES "" CACHE PATH "A folder of dependencies' archives, used instead of downloads")

# Unpacks a download, and sets ${name}_SOURCE_DIR and ${name}_BINARY_DIR.
function(tare_unpack name url sha256)
  if(TARE_ARCHIVES)
    cmake_path(GET url FILENAME archive)
    set(url ${TARE_ARCHIVES}/${name}-${archive})
  endif()
  message(STATUS "The system has no suitable ${name}: using ${url}")
  # A SOURCE_SUBDIR without a CMakeLists.txt only unpacks it, so that it can be added below with
  # EXCLUDE_FROM_ALL, which keeps its tools from being built and its files from being installed.
  FetchContent_Declare(${name} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
  set(${name}_BINARY_DIR ${${name}_BINARY_DIR} PARENT_SCOPE)
endfunction()

# A further argument names the folder of its CMakeLists.txt.
function(tare_download name url sha256)
  tare_unpack(${name} ${url} ${sha256})
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(BUILD_SHARED_LIBS OFF)
  set(FMT_SYSTEM_HEADERS ON)
  set(JSON_SystemInclude ON)
  foreach(part BUILD_PROGRAMS BUILD_SHARED BUILD_TESTS LEGACY_SUPPORT MULTITHREAD_SUPPORT)
    set(ZSTD_${part} OFF CACHE BOOL "")
  endforeach()
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  add_subdirectory(${${name}_SOURCE_DIR}/${ARGN} ${${name}_BINARY_DIR} EXCLUDE_FROM_ALL)
endfunction()

find_package(Threads REQUIRED)

find_package(fmt 9 QUIET)
if(NOT TARGET fmt::fmt)
  tare_download(fmt https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
                5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
endif()

find_package(nlohmann_json 3.11 QUIET)
if(NOT TARGET nlohmann_json::nlohmann_json)
  tare_download(json https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
                d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)
endif()

find_package(hwy 1.0.3 QUIET)
if(NOT TARGET hwy::hwy)
  tare_download(highway https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
                566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)
  add_library(hwy::hwy ALIAS hwy)
  target_include_directories(hwy SYSTEM INTERFACE $<TARGET_PROPERTY:hwy,SOURCE_DIR>)
endif()

add_library(tare_zstd INTERFACE)
find_package(zstd 1.4 CONFIG QUIET)
if(TARGET zstd::libzstd_shared)
  target_link_libraries(tare_zstd INTERFACE zstd::libzstd_shared)
else()
  tare_download(zstd https://github.com/facebook/zstd/releases/download/v1.5.7/zstd-1.5.7.tar.gz
                eb33e51f49a15e023950cd7825ca74a4a2b43db8354825ac24fc1b7ee09e6fa3 build/cmake)
  target_link_libraries(tare_zstd INTERFACE libzstd_static)
endif()

# Only its header is used. XXH3 has given the same sums since 0.8.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(XXHASH_INCLUDE_DIR)
  file(STRINGS ${XXHASH_INCLUDE_DIR}/xxhash.h xxhash_is_old REGEX "define XXH_VERSION_MINOR +[0-7]$")
endif()
add_library(tare_xxhash INTERFACE)
if(XXHASH_INCLUDE_DIR AND NOT xxhash_is_old)
  target_include_directories(tare_xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
else()
  tare_unpack(xxhash https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
              aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)
  target_include_directories(tare_xxhash SYSTEM INTERFACE ${xxhash_SOURCE_DIR})
endif()

add_library(tare_eigen INTERFACE)
find_package(Eigen3 3.4 CONFIG QUIET)
if(TARGET Eigen3::Eigen)
  target_link_libraries(tare_eigen INTERFACE Eigen3::Eigen)
else()
  tare_unpack(eigen https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
              8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
  target_include_directories(tare_eigen SYSTEM INTERFACE ${eigen_SOURCE_DIR})
endif()

# NVIDIA's installer leaves nvcc off the PATH.
set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin")
