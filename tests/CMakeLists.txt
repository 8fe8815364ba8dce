find_package(GTest REQUIRED)

# One executable for a room. Tests see Tare's insides.
function(tare_add_tests room)
  add_executable(${room}_tests ${ARGN})
  target_include_directories(${room}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${room}_tests PRIVATE tare_rooms tare_gpu GTest::gmock GTest::gtest_main)
  add_test(NAME ${room} COMMAND ${room}_tests)
endfunction()

foreach(room core kernels io graph models engine workflows fuzz)
  add_subdirectory(${room})
endforeach()
