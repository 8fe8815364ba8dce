# Most of a file's compile time goes on headers and templates that its neighbours use too. So each
# room's files compile as one, and their private names must differ. Files with options of their own,
# which the SIMD ones have, stay apart.
option(TARE_UNITY "Compile each room as one file: a quicker first build, and slower rebuilds" ON)

function(tare_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TARE_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes the united files for headers, which should have no private types.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_filename_component(source ${source} ABSOLUTE)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX MATCH "^(src/)?[a-z]+" room ${path})
    string(MAKE_C_IDENTIFIER ${room} room)
    # Each family has a `build` of its own.
    if(NOT path MATCHES "^src/models/families/")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${room})
    endif()
  endforeach()
endfunction()
