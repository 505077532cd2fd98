# Loops with conditions become vector code only if floats cannot trap.
set_source_files_properties(src/cpu/vectors.c src/cpu/families/depthwise.c src/cpu/families/integers.c
                            src/cpu/bytes.c src/cpu/shortcuts.c src/cpu/weight_sums.c src/base/dtype.c
                            src/primitives/blocks.c src/cpu/families/recurrent.c src/cpu/sampling.c
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")
# Clang warns of each "omp simd" loop that it leaves scalar, which is still right.
if(CMAKE_C_COMPILER_ID MATCHES Clang)
  set_property(SOURCE src/cpu/vectors.c APPEND PROPERTY COMPILE_OPTIONS -Wno-pass-failed)
endif()
