/* Hopper's copy engine, and the rings in shared memory that it fills. */
#pragma once
#include "barriers.cuh"

template <int STAGES> struct Ring {
    u32 stage = 0, parity = 0;

    DEVICE void next()
    {
        if (++stage == STAGES)
            stage = 0, parity ^= 1;
    }
    DEVICE void skip(u32 count)
    {
        parity ^= (stage + count) / STAGES & 1;
        stage = (stage + count) % STAGES;
    }
};

DEVICE void load_box(u32 to, const TensorMap &map, u32 barrier, int k, int row, int inner_batch, int outer_batch)
{
    PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
        "[%2];",
        "r"(to), "l"(&map), "r"(barrier), "r"(k), "r"(row), "r"(inner_batch), "r"(outer_batch));
}

/* Into L2. */
DEVICE void fetch_box(const TensorMap &map, int k, int row, int inner_batch = 0, int outer_batch = 0)
{
    PTX("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];", "l"(&map), "r"(k), "r"(row),
        "r"(inner_batch), "r"(outer_batch));
}

/* True in one lane of the warp. Unlike a test of the lane, it lets ptxas issue a copy without a loop. */
DEVICE bool is_elected()
{
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}
