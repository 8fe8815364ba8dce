# How the folders of src become targets.

# Files with HWY_TARGET_INCLUDE compile once for each SIMD target: AVX-512, AVX2 and SSSE3 on x86,
# NEON on Arm. The layouts need vectors of a size known when compiling, and a byte shuffle.
function(tare_mark_simd)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(options -mssse3 "-DHWY_DISABLED_TARGETS=(~(HWY_SSSE3|HWY_AVX2|HWY_AVX3))")
  else()
    set(options -march=armv8-a+crypto -DHWY_COMPILE_ONLY_STATIC)
  endif()
  foreach(source ${ARGN})
    file(STRINGS ${source} is_simd REGEX "^#define HWY_TARGET_INCLUDE")
    if(is_simd)
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${options}")
    endif()
  endforeach()
endfunction()

# tare_layer(NAME USES layer... EXCEPT regex) makes the target tare_NAME of the folder src/NAME.
#
# Its include path has a link to that folder alone, besides those of the layers that it uses, so an
# include of any other layer does not compile. Its sources for a GPU go to TARE_GPU_SOURCES instead.
function(tare_layer name)
  cmake_parse_arguments(layer "" EXCEPT USES ${ARGN})
  set(links ${PROJECT_BINARY_DIR}/layers/${name}/src)
  file(MAKE_DIRECTORY ${links})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${name} ${links}/${name} SYMBOLIC)

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp ${name}/*.cu)
  if(layer_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "/src/${name}/(${layer_EXCEPT})")
  endif()
  set(for_gpu ${sources})
  set(gpu_pattern "\\.cu$|/src/${name}/(.*/cuda/|uploader)")
  list(FILTER for_gpu INCLUDE REGEX ${gpu_pattern})
  list(FILTER sources EXCLUDE REGEX ${gpu_pattern})
  set(TARE_GPU_SOURCES ${TARE_GPU_SOURCES} ${for_gpu} CACHE INTERNAL "")

  add_library(tare_${name} OBJECT ${sources})
  target_include_directories(tare_${name} PUBLIC ${links})
  list(TRANSFORM layer_USES PREPEND tare_)
  target_link_libraries(tare_${name} PUBLIC tare_settings ${layer_USES})
  tare_mark_simd(${sources})
  tare_unite(tare_${name})
  target_link_libraries(tare_layers INTERFACE tare_${name})
  set_property(TARGET tare_layers APPEND PROPERTY OBJECTS $<TARGET_OBJECTS:tare_${name}>)
endfunction()

# Writes FOLDER/registry, whose three headers include those of each layout's folder in turn.
function(tare_write_registry folder)
  foreach(header format.h cpu-inl.h cuda.cuh)
    set(includes "")
    set(calls "")
    foreach(layout ${ARGN})
      if(header STREQUAL format.h AND NOT EXISTS ${layout}/${header})
        continue()
      endif()
      cmake_path(GET layout FILENAME name)
      string(APPEND includes "#include \"${layout}/${header}\"\n")
      string(APPEND calls " call(${name})")
    endforeach()
    file(CONFIGURE OUTPUT ${folder}/registry/${header}
         CONTENT "${includes}#define TARE_EACH_LAYOUT(call)${calls}\n")
  endforeach()
endfunction()

# Has a target define, for each file in a folder, a constant of that file's name with its text.
function(tare_embed target namespace folder)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*)
  set(constants "")
  foreach(file ${files})
    cmake_path(GET file STEM name)
    file(READ ${file} text)
    string(APPEND constants "extern const char* const ${name} = R\"text(${text})text\";\n")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${target}_embedded.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT "namespace ${namespace} {\n@constants@}\n")
  target_sources(${target} PRIVATE ${source})
endfunction()
