# Most of a file's compile time goes on headers and templates that its neighbours use too. So each
# target's files compile as one, and their private names must differ. Files with options of their
# own, which the SIMD ones have, stay apart.
option(TARE_UNITY "Compile each layer as one file: a quicker first build, and slower rebuilds" ON)

function(tare_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TARE_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes the united files for headers, which should have no private types.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  # A test puts another registry in place of this one.
  list(FILTER sources EXCLUDE REGEX "/registry.cpp$")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP all)
  set(generated ${sources})
  list(FILTER generated INCLUDE REGEX "/compiler/generated")
  set_source_files_properties(${generated} PROPERTIES UNITY_GROUP generated)
  # Eigen is slow to compile.
  set(with_eigen ${sources})
  list(FILTER with_eigen INCLUDE REGEX "/src/sparse/tensor/")
  set_source_files_properties(${with_eigen} PROPERTIES UNITY_GROUP tensor)
  # The largest layer is cut in four, so that it rebuilds sooner.
  list(FILTER sources INCLUDE REGEX "/src/llm/(models|engine|scheduler|prefix)/")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP engine)
  list(FILTER sources INCLUDE REGEX "/src/llm/models/")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP models)
  list(FILTER sources INCLUDE REGEX "/models/families/")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP families)
endfunction()
