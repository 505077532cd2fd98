/* The threads that share one row of a kernel with reductions.
 * Generated: THREADS, LANES (of a team, in one block), BLOCKS (of the cluster that a team is, or 1), ACROSS
 * (neighbouring threads have neighbouring rows), and TURNS (runs for each lane, if few enough to stay in registers;
 * otherwise 0). Each part of a kernel includes it for itself. */

constexpr int TEAMS = THREADS / LANES;

/* Visits a lane's runs, a batch at a time. A batch is unrolled and has no branch, so all its loads are in flight at
 * once: a run past the end is the first one over again. With TURNS, there is one batch. */
constexpr int BATCH = TURNS ? TURNS : ACROSS ? 8 : 4, APART = BLOCKS * LANES;
#define EACH_TURN(runs)                                                                                    \
    _Pragma("unroll 1") for (Index batch = 0; TURNS ? batch == 0 : batch < (runs); batch += BATCH * APART) \
        _Pragma("unroll") for (Index turn = 0, run = batch + team.lane; turn < BATCH; turn++, run += APART)

/* Those who ask with the same arguments share it. */
template <class Value, int STEP, int COUNT> DEVICE Value *room_for_parts()
{
    __shared__ Value room[COUNT];
    return room;
}

template <class Value, Value (*combine)(Value, Value), int COUNT> DEVICE Value among_lanes(Value total)
{
    _Pragma("unroll") for (int bit = 1; bit < COUNT; bit *= 2) total = combine(total, __shfl_xor_sync(~0U, total, bit));
    return total;
}

/* Each block writes its total into every block's `totals`. */
template <class Value, Value (*combine)(Value, Value)> DEVICE Value among_blocks(Value total, Value *totals)
{
    if (threadIdx.x < BLOCKS) {
        Value *theirs = totals + blockIdx.x % BLOCKS;
        asm("mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(threadIdx.x));
        *theirs = total;
    }
    PTX("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;");
    return among_lanes<Value, combine, BLOCKS>(totals[threadIdx.x % BLOCKS]);
}

struct Team {
    int number, lane;
    bool has_row; /* the last block may have spare teams, which must still reach every barrier */

    /* Every lane gets the result. Along a row, each STEP has shared memory of its own, so one barrier is enough. */
    template <class Value, Value (*combine)(Value, Value), int STEP> DEVICE Value all(Value total) const
    {
        constexpr int BY_SHUFFLE = ACROSS ? 1 : LANES < 32 ? LANES : 32, PARTS = LANES / BY_SHUFFLE;
        total = among_lanes<Value, combine, BY_SHUFFLE>(total);
        if constexpr (PARTS > 1 && ACROSS) {
            Value *parts = room_for_parts<Value, -1, PARTS * TEAMS>();
            __syncthreads();
            parts[lane * TEAMS + number] = total;
            __syncthreads();
            total = parts[number];
            for (int part = 1; part < PARTS; part++)
                total = combine(total, parts[part * TEAMS + number]);
        } else if constexpr (PARTS > 1) {
            Value *parts = room_for_parts<Value, STEP, PARTS * TEAMS + BLOCKS>();
            if (lane % 32 == 0)
                parts[threadIdx.x / 32] = total;
            __syncthreads();
            total = among_lanes<Value, combine, PARTS>(parts[number * PARTS + lane % PARTS]);
            if constexpr (BLOCKS > 1)
                total = among_blocks<Value, combine>(total, parts + PARTS);
        }
        return total;
    }

    /* The same for a run of rows. A warp adds up its own lanes, and then one thread the warps of each row. */
    template <class Value, Value (*combine)(Value, Value)> DEVICE void all_of_run(Value (&totals)[RUN]) const
    {
        constexpr int IN_WARP = TEAMS < 32 ? 32 / TEAMS : 1, PARTS = LANES / IN_WARP, ROWS = TEAMS * RUN;
        _Pragma("unroll") for (int bit = TEAMS; bit < 32; bit *= 2) EACH(e, RUN) totals[e] =
            combine(totals[e], __shfl_xor_sync(~0U, totals[e], bit));
        if constexpr (PARTS > 1) {
            Value *parts = (Value *)room_for_parts<u32, -2, PARTS * ROWS>();
            __syncthreads();
            EACH(e, RUN)
                if (lane % IN_WARP == 0)
                    parts[lane / IN_WARP * ROWS + e * TEAMS + number] = totals[e];
            __syncthreads();
            for (int row = threadIdx.x; row < ROWS; row += THREADS) {
                Value total = parts[row];
                for (int part = 1; part < PARTS; part++)
                    total = combine(total, parts[part * ROWS + row]);
                parts[row] = total;
            }
            __syncthreads();
            EACH(e, RUN)
                totals[e] = parts[e * TEAMS + number];
        }
    }
};
