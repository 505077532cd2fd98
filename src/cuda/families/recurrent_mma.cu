/* A recurrence whose weights stay on the chip, as the left operand of mma.sync. A warp has all the gates of 8 units,
 * two gates to a tile, and the columns are 8 rows of the batch. So each thread ends with all the sums of its two cells.
 * Generated: what cells.cuh needs, PADDED (units), and KEPT (how many slices of 16 weights a row has
 * in registers; the rest are in shared memory). */
using Sum = F32; /* These two are for mma.cuh. */
constexpr int RUN = 8;
#include "cells.cuh"
#include "mma.cuh"

constexpr int TILES = (GATES + 1) / 2, SLICES = (UNITS + 31) / 32 * 2;

/* A unit's factors for the 8 rows are 16 bytes. */
using Factors = Exchange<PADDED * 16>;

/* Two neighbouring weights. */
DEVICE u32 load_pair(const Share &share, int gate, int unit, int k)
{
    if (gate >= GATES || unit >= UNITS || k >= UNITS)
        return 0;
    const char *from = share.args.weights + i64(share.weight_row(gate, unit) + k) * 2;
    if constexpr (UNITS % 2 == 0)
        return global<u32>(from);
    return global<u16>(from) | (k + 1 < UNITS ? global<u16>(from + 2) << 16 : 0);
}

struct Weights {
    Piece<16> kept[KEPT][TILES];
    Piece<16> *others; /* this thread's first */

    DEVICE Piece<16> &other(int slice, int tile) const
    {
        return others[((slice - KEPT) * TILES + tile) * THREADS];
    }

    static DEVICE Piece<16> fragment(const Share &share, int unit, int slice, int tile)
    {
        Piece<16> piece;
        EACH(i, 4)
            piece.words[i] = load_pair(share, 2 * tile + i % 2, unit, 16 * slice + i / 2 * 8 + threadIdx.x % 4 * 2);
        return piece;
    }

    DEVICE void load(const Share &share, int unit)
    {
        _Pragma("unroll 4") for (int slice = KEPT; slice < SLICES; slice++) EACH(tile, TILES) other(slice, tile) =
            fragment(share, unit, slice, tile);
        EACH(slice, KEPT)
            EACH(tile, TILES)
                kept[slice][tile] = fragment(share, unit, slice, tile);
    }

    /* Fills in the gates of the tiles from FIRST up to END. Even and odd slices are summed apart, to overlap more. */
    template <int FIRST, int END> DEVICE void multiply(Real (&sums)[2][GATES], const Factors &factors) const
    {
        const u32 from = __cvta_generic_to_shared(factors.received()) + threadIdx.x % 32 * 16;
        float parts[2][TILES][4] = {};
        EACH(pair, SLICES / 2) {
            u32 b[4];
            load_fragments<true>(b, from + pair * 32 * 16);
            EACH(odd, 2) {
                const int slice = 2 * pair + odd;
                EACH(i, END - FIRST) {
                    const Piece<16> a = slice < KEPT ? kept[slice % KEPT][FIRST + i] : other(slice, FIRST + i);
                    warp_mma(T{}, parts[odd][FIRST + i], a.words, b[2 * odd], b[2 * odd + 1]);
                }
            }
        }
        EACH(gate, GATES) {
            if (gate / 2 < FIRST || gate / 2 >= END)
                continue;
            EACH(e, 2)
                sums[e][gate] = parts[0][gate / 2][gate % 2 * 2 + e] + parts[1][gate / 2][gate % 2 * 2 + e];
        }
    }
};

DEVICE void send(const Factors &factors, int unit, Real first, Real second)
{
    const u32 pair = T::narrow(first, second), lane = threadIdx.x % 32;
    EACH(block, CLUSTER)
        factors.send_to((block + blockIdx.x) % CLUSTER, unit * 16 + lane % 4 * 4, pair);
}

KERNEL IN_CLUSTERS __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Arguments args)
{
    extern __shared__ __align__(16) char room[];
    const Share share = {args};
    const int lane = threadIdx.x % 32, unit = (blockIdx.x % CLUSTER * THREADS + threadIdx.x) / 4;
    Factors factors = {room};
    Weights weights;
    weights.others = (Piece<16> *)(room + Factors::ROOM) + threadIdx.x;
    await_last_kernel();
    weights.load(share, unit);
    factors.open();

    Cell cells[2];
    u16 coming[2][GATES]; /* the next step's inputs */
    auto load_inputs = [&](Index step) {
        EACH(e, 2)
            EACH(gate, GATES)
                coming[e][gate] = global<u16>(share.input_address(step, cells[e].row, gate, cells[e].unit));
    };
    EACH(e, 2)
        cells[e].start(share, share.first_row + lane % 4 * 2 + e, unit);
    load_inputs(0);
    send(factors, unit, cells[0].factor(), cells[1].factor());
    for (Index step = 0; step < args.steps; step++) {
        /* This much is done while the factors are on their way. */
        Real inputs[2][GATES], sums[2][GATES];
        EACH(e, 2)
            EACH(gate, GATES)
                inputs[e][gate] = T::widen(coming[e][gate]);
        load_inputs(min(step + 1, args.steps - 1));
        share.fetch_ahead(step, lane / 4 % 2 ? cells[1].row : cells[0].row, lane / 8 % GATES, cells[0].unit);

        factors.receive();
        weights.multiply<0, MULTIPLIES_TWICE ? 1 : TILES>(sums, factors);
        if constexpr (MULTIPLIES_TWICE) {
            send(factors, unit, cells[0].reset_factor(share, inputs[0], sums[0]),
                 cells[1].reset_factor(share, inputs[1], sums[1]));
            factors.receive();
            weights.multiply<1, TILES>(sums, factors);
        }
        EACH(e, 2)
            cells[e].advance(share, share.time(step), inputs[e], sums[e]);
        send(factors, unit, cells[0].factor(), cells[1].factor());
        EACH(e, 2)
            cells[e].write_output(share, share.time(step));
    }
    allow_next_kernel(); /* Any sooner, its blocks would wait beside these. */
    EACH(e, 2)
        cells[e].write_states(share);
    factors.receive(); /* No block may end while another writes to it. */
}
