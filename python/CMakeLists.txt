# The binding: a part of Tare's build (TARE_PYTHON), or a project of its own over an installed Tare.
if(NOT TARGET tare::tare)
  cmake_minimum_required(VERSION 3.24)
  project(tare_python LANGUAGES CXX)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  find_package(tare REQUIRED)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS
                    binding/module.cpp binding/archive.cpp binding/convert.cpp binding/engine.cpp
                    binding/array.cpp
                    binding/guest_matrix.cpp binding/planning.cpp binding/prefix.cpp
                    binding/sparse.cpp binding/sparse_jobs.cpp
                    binding/reports.cpp binding/comm.cpp binding/diagnosis.cpp
                    binding/serialise.cpp binding/compiler.cpp binding/training.cpp)
if(COMMAND tare_unite)
  tare_unite(_native)
endif()
target_link_libraries(_native PRIVATE tare::tare)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_compile_definitions(_native PRIVATE TARE_VERSION="${tare_VERSION}")

nanobind_add_stub(native_stub MODULE _native OUTPUT _native.pyi DEPENDS _native
                  PYTHON_PATH $<TARGET_FILE_DIR:_native>)
set(stub ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi)

# A wheel holds the libraries in tare/lib.
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
install(TARGETS _native LIBRARY DESTINATION tare COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${stub} DESTINATION tare COMPONENT python EXCLUDE_FROM_ALL)

# Makes the source folder importable, with this build's module and its stub.
add_custom_target(python_in_place
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:_native>
          ${CMAKE_CURRENT_SOURCE_DIR}/tare/$<TARGET_FILE_NAME:_native>
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${stub} ${CMAKE_CURRENT_SOURCE_DIR}/tare)
add_dependencies(python_in_place _native native_stub)
