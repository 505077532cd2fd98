/* For loops that should use the widest vectors that the processor has. The loader chooses among the clones. */
#pragma once

#if !defined(__x86_64__) || defined(__SANITIZE_THREAD__) /* which is not ready when the loader chooses */
#define VECTORISED
#elif defined(__clang__) || __GNUC__ < 12 /* these can choose by one feature, but not by a level */
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#endif
#define INLINED static inline __attribute__((always_inline))
