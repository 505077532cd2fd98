/* What a device has, and how fast it is. Families ask these facts, and never a device's name. */
#pragma once

#include <stdbool.h>

/* The most that a device can do in a second: operations in products of each type, and bytes of its memory. */
typedef struct Rates {
    double fp32, tf32, fp16, fp8, int8, bytes;
} Rates;

typedef struct Hardware {
    const char *target; /* what its kernels are compiled for: "cpu", "sm_90a" and so on */
    const char *name;   /* such as "NVIDIA H100 80GB HBM3" */
    int multiprocessors;
    int shared_bytes; /* the most shared memory that one block may have */
    double hertz;
    Rates rates;    /* zero where they are not known */
    bool has_wgmma; /* with TMA */
    bool has_bf16;  /* and TF32, on its tensor cores */
    bool has_fp8;
    bool pairs_columns; /* the epilogues of its narrow products can have a STEP_PAIR */
    bool has_phases;    /* its convolutions can interleave phases as they store */
    bool has_dependent_launch;
    bool widens_fp16;  /* its FP16 products are FP32 ones, so codes with zero points are better off in 8 bits */
    bool reads_packed; /* it has a family for products by packed weights */
    bool has_clusters;
    int most_recurrent_bytes; /* of 16-bit weights, for a loop in one kernel to beat launches; zero for no limit */
} Hardware;
