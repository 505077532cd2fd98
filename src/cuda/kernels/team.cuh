/* The threads that share one row of a kernel with reductions.
 * Generated: THREADS, LANES (in a team), ACROSS (neighbouring threads have neighbouring rows), and TURNS (runs for each
 * lane, if few enough to stay in registers; otherwise 0). Each part of a kernel includes it for itself. */

constexpr int TEAMS = THREADS / LANES;

/* Visits a lane's runs. With TURNS, it unrolls and has no branch: a run past the end is the last one over again. */
#define EACH_TURN(runs)                                                                                              \
    _Pragma("unroll (TURNS ? TURNS : 2)") for (Index turn = 0, run = team.lane; TURNS ? turn < TURNS : run < (runs); \
                                               turn++, run += LANES)

/* All of a kernel's reductions share it. As a template, it takes no memory in kernels that have no use for it. */
template <int BYTES> DEVICE char *room_for_runs()
{
    __shared__ __align__(16) char room[THREADS * RUN * BYTES];
    return room;
}

struct Team {
    int number, lane;
    bool has_row; /* the last block may have spare teams, which must still reach every barrier */

    /* Every lane gets the result. */
    template <class Value, Value (*combine)(Value, Value)> DEVICE Value all(Value total) const
    {
        constexpr int BY_SHUFFLE = ACROSS ? 1 : LANES < 32 ? LANES : 32, PARTS = LANES / BY_SHUFFLE;
        _Pragma("unroll") for (int bit = 1; bit < BY_SHUFFLE; bit *= 2) total =
            combine(total, __shfl_xor_sync(~0U, total, bit));
        if constexpr (PARTS > 1) {
            __shared__ Value parts[PARTS][TEAMS];
            __syncthreads();
            if (lane % BY_SHUFFLE == 0)
                parts[lane / BY_SHUFFLE][number] = total;
            __syncthreads();
            total = parts[0][number];
            for (int part = 1; part < PARTS; part++)
                total = combine(total, parts[part][number]);
        }
        return total;
    }

    /* The same for a run of rows. One thread adds up the lanes of each row. */
    template <class Value, Value (*combine)(Value, Value)> DEVICE void all_of_run(Value (&totals)[RUN]) const
    {
        if constexpr (LANES > 1) {
            constexpr int ROWS = TEAMS * RUN;
            Value *parts = (Value *)room_for_runs<sizeof(u32)>();
            __syncthreads();
            EACH(e, RUN)
                parts[lane * ROWS + e * TEAMS + number] = totals[e];
            __syncthreads();
            for (int row = threadIdx.x; row < ROWS; row += THREADS) {
                Value total = parts[row];
                for (int part = 1; part < LANES; part++)
                    total = combine(total, parts[part * ROWS + row]);
                parts[row] = total;
            }
            __syncthreads();
            EACH(e, RUN)
                totals[e] = parts[e * TEAMS + number];
        }
    }
};
