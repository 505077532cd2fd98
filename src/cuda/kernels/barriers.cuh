/* Barriers in shared memory that count arrivals and bytes, from Hopper on. Their addresses are 32-bit offsets. */
#pragma once

DEVICE void barrier_init(u32 barrier, int count)
{
    PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(barrier), "r"(count));
}

DEVICE void barrier_arrive(u32 barrier)
{
    PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(barrier));
}

DEVICE void barrier_expect(u32 barrier, int bytes)
{
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(barrier), "r"(bytes));
}

/* Bounded, so that a fault ends in an error and not a hang. After setmaxnreg, `trap` would make ptxas spill. */
DEVICE void barrier_wait(u32 barrier, u32 parity)
{
    PTX("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "  add.u32 tries, tries, 1; setp.gt.u32 p, tries, 0x1000000; @p brkpt; bra AGAIN;\n"
        "DONE: }",
        "r"(barrier), "r"(parity));
}

/* Makes this thread's writes to shared memory visible to the tensor cores. */
DEVICE void publish()
{
    PTX("fence.proxy.async.shared::cta;");
}

DEVICE void publish_barriers()
{
    PTX("fence.mbarrier_init.release.cluster;");
    publish();
}

/* The same place in another block of the cluster. */
DEVICE u32 in_block(u32 address, u32 block)
{
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}
