foreach(name attention decode faults matmul records)
  add_executable(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE tare::tare fmt::fmt)
endforeach()

add_executable(bench_codecs codecs.cpp)
target_link_libraries(bench_codecs PRIVATE tare_rooms tare_gpu)

# One real job for each class of fault, and a healthy one.
add_test(NAME faults COMMAND bench_faults 0 1)
set_tests_properties(faults PROPERTIES RUN_SERIAL ON)
