/* A ring in shared memory for weights that are read once. A stage has ROWS rows of up to BYTES each, a multiple of 16.
 * All threads of the block call each function. */
#pragma once
#include "barriers.cuh"
#include "mma.cuh"

template <int STAGES, int ROWS, int BYTES, int WARPS, bool IN_BULK> struct Stream {
    /* With this padding, the 64 bytes that four lanes read lie in other banks than those of the next row. */
    alignas(16) char rows[STAGES][ROWS][BYTES + 64];
    u64 full[STAGES];

    static DEVICE u32 address(const void *pointer)
    {
        return u32(__cvta_generic_to_shared(pointer));
    }

    DEVICE void open()
    {
        if constexpr (IN_BULK) {
            if (threadIdx.x < STAGES) {
                barrier_init(address(&full[threadIdx.x]), WARPS);
                publish_barriers();
            }
            __syncthreads();
        }
    }

    /* Starts to copy `count` rows, which may be none. The others keep what they held. */
    DEVICE void load(u32 stage, const char *from, Index pitch, int count, int bytes)
    {
        if constexpr (IN_BULK) {
            if (threadIdx.x % 32 == 0 && count > 0)
                load_in_bulk(stage, from, pitch, count, bytes);
            __syncwarp();
        } else {
            EACH(i, ROWS * BYTES / 16 / (32 * WARPS)) {
                const u32 piece = threadIdx.x + i * 32 * WARPS, row = piece / (BYTES / 16),
                          at = piece % (BYTES / 16) * 16;
                if (row < count && at < bytes)
                    start_copy<16, false>(address(&rows[stage][row][at]), from + i64(row) * pitch + at, 16);
            }
            end_copy_group();
        }
    }

    /* In place of `load`, once there is nothing left. */
    DEVICE void skip()
    {
        if constexpr (!IN_BULK)
            end_copy_group();
    }

    DEVICE void await(u32 stage, u32 parity)
    {
        if constexpr (IN_BULK) {
            barrier_wait(address(&full[stage]), parity);
        } else {
            await_copies<STAGES - 1>();
            __syncthreads();
        }
    }

    DEVICE Piece<16> piece(u32 stage, u32 row, u32 byte) const
    {
        return *(const Piece<16> *)&rows[stage][row][byte];
    }

    /* Each warp copies its share of the rows, which is whole eights. They are marked as the first to leave L2, so that
     * activations and code stay there. */
    DEVICE void load_in_bulk(u32 stage, const char *from, Index pitch, int count, int bytes)
    {
        constexpr u64 EVICT_FIRST = 0x12f0000000000000;
        const u32 barrier = address(&full[stage]);
        barrier_expect(barrier, count / WARPS * bytes);
        EACH(i, ROWS / WARPS) {
            const u32 row = i * WARPS + threadIdx.x / 32;
            if (row < count)
                PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                    "[%3], %4;",
                    "r"(address(rows[stage][row])), "l"(from + i64(row) * pitch), "r"(bytes), "r"(barrier),
                    "l"(EVICT_FIRST));
        }
    }
};
