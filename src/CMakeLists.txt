# What every source file of Tare and its tests is compiled with. No product and sum are fused unless
# the source says so: a result must not depend on which loop the compiler happened to make.
add_library(tare_settings INTERFACE)
target_include_directories(tare_settings INTERFACE ../include)
target_compile_options(tare_settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off>)
target_link_libraries(tare_settings INTERFACE
  fmt::fmt nlohmann_json::nlohmann_json hwy::hwy tare_zstd tare_xxhash Threads::Threads
  ${CMAKE_DL_LIBS})
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 15)
  # Its conversions of half floats are calls to functions that libgcc lacks on x86.
  target_link_options(tare_settings INTERFACE --rtlib=compiler-rt --unwindlib=libgcc)
endif()

# The headers of all layers. Its property OBJECTS has all of their code that is not for a GPU.
add_library(tare_layers INTERFACE)
set(TARE_GPU_SOURCES "" CACHE INTERNAL "")
tare_layer(core)
tare_layer(device USES core EXCEPT "absent|driver/")
tare_layer(codecs USES device)
tare_layer(layouts USES codecs)
tare_layer(kernels USES layouts)
tare_layer(sparse USES kernels comm)
target_link_libraries(tare_sparse PRIVATE tare_eigen)
tare_layer(check USES sparse EXCEPT "main|gate/")
tare_layer(compiler USES kernels)
tare_embed(tare_compiler tare::gen::prelude compiler/generated/prelude)
tare_layer(io USES layouts)
tare_layer(comm USES io EXCEPT "absent|transports/(nccl|mpi_module)")
tare_layer(train USES comm)
tare_layer(llm USES compiler comm)
tare_layer(tools USES llm train)
add_subdirectory(layouts)
get_target_property(objects tare_layers OBJECTS)

# The GPU's code. Tests link the same kernels on an emulator in its place.
if(TARE_HAS_CUDA)
  file(GLOB driver CONFIGURE_DEPENDS device/driver/*.cpp device/driver/*.cu)
  add_library(tare_gpu OBJECT ${TARE_GPU_SOURCES} ${driver} comm/transports/nccl.cpp)
  target_compile_options(tare_gpu PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false -Xfatbin=-compress-all>)
  target_compile_definitions(tare_gpu PRIVATE TARE_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
  target_link_libraries(tare_gpu PUBLIC CUDA::cudart_static)
else()
  add_library(tare_gpu OBJECT device/absent.cpp comm/absent.cpp)
endif()
target_link_libraries(tare_gpu PRIVATE tare_kernels tare_comm)

# The self-check's gate, which belongs to shared libraries: their build IDs name their results, and
# their child process is the program that lies beside them.
file(GLOB gate CONFIGURE_DEPENDS check/gate/*.cpp)
add_library(tare_gate OBJECT ${gate})
target_link_libraries(tare_gate PRIVATE tare_check)
target_link_options(tare_gate INTERFACE LINKER:--build-id)
target_compile_options(tare_gate PRIVATE $<$<CONFIG:Release>:-O1>)
tare_unite(tare_gate)
add_executable(tare-check check/main.cpp)
target_include_directories(tare-check PRIVATE .)
target_link_libraries(tare-check PRIVATE ${CMAKE_DL_LIBS})

add_library(tare SHARED ${objects})
add_library(tare::tare ALIAS tare)
target_link_libraries(tare PRIVATE tare_settings tare_gate tare_gpu)
target_link_options(tare PRIVATE LINKER:--no-undefined)
target_compile_features(tare PUBLIC cxx_std_20)
target_include_directories(tare PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
add_dependencies(tare tare-check)

# libtare.so loads this from its own folder, and only when asked for MPI.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  include(GNUInstallDirs)
  add_library(tare_mpi MODULE comm/transports/mpi_module.cpp)
  target_include_directories(tare_mpi PRIVATE . ../include)
  target_compile_options(tare_mpi PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  target_link_libraries(tare_mpi PRIVATE MPI::MPI_CXX)
  set_target_properties(tare_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  add_dependencies(tare tare_mpi)
  install(TARGETS tare_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
endif()
