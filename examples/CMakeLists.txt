# A project of its own: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<Tare's prefix>
cmake_minimum_required(VERSION 3.24)
project(tare_examples LANGUAGES CXX)

if(NOT TARGET tare::tare)
  find_package(tare REQUIRED)
endif()

add_executable(fuse fuse.cpp)
target_link_libraries(fuse PRIVATE tare::tare)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE tare::tare)

find_package(Threads REQUIRED)
add_executable(sign_codec sign_codec.cpp)
target_link_libraries(sign_codec PRIVATE tare::tare Threads::Threads)
