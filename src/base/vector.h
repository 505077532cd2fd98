/* For loops that should use the widest vectors that the processor has. The loader chooses among the clones. */
#pragma once

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) /* which is not ready when the loader chooses */
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif
#define INLINED static inline __attribute__((always_inline))
