# Loops with conditions become vector code only if floats cannot trap.
set_source_files_properties(src/cpu/vectors.c src/cpu/depthwise.c src/cpu/integers.c src/base/dtype.c
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno")
