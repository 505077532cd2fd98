/* A recurrence of any type and size, without tensor cores. A team of lanes shares the sums of one unit, and then each
 * of its first ROWS lanes has one cell. A block takes its units in TURNS.
 * Generated: what cells.cuh needs, LANES, TURNS, and KEPT (how many weights of each of its rows a lane has in shared
 * memory; it reads the rest from L2 at every step). */
#include "cells.cuh"

constexpr int TEAMS = THREADS / LANES, DEPTH = (UNITS + LANES - 1) / LANES;
constexpr int PADDED = CLUSTER * TURNS * TEAMS;

template <class Value, int N>
struct alignas(N == 3                   ? sizeof(Value)
               : N * sizeof(Value) < 16 ? N * sizeof(Value)
                                        : 16) Several {
    Value items[N];
};

using Gates = Several<typename T::Bits, GATES>;
using Rows = Several<Real, ROWS>;
using Factors = Exchange<PADDED * sizeof(Rows)>;

DEVICE int unit_at(int turn)
{
    return (blockIdx.x % CLUSTER * TURNS + turn) * TEAMS + threadIdx.x / LANES;
}

struct Weights {
    const Share &share;
    Gates *kept; /* this thread's first */

    DEVICE Gates from_memory(int turn, int i) const
    {
        const int k = i * LANES + threadIdx.x % LANES, unit = min(unit_at(turn), UNITS - 1);
        Gates gates = {};
        EACH(gate, GATES)
            if (k < UNITS)
                gates.items[gate] =
                    global<typename T::Bits>(share.args.weights + i64(share.weight_row(gate, unit) + k) * SIZE<T>);
        return gates;
    }

    DEVICE void load() const
    {
        _Pragma("unroll 4") for (int i = 0; i < TURNS * KEPT; i++) kept[i * THREADS] =
            from_memory(i % TURNS, i / TURNS);
    }

    /* Fills in the gates from FIRST up to END, for this lane's row. */
    template <int FIRST, int END> DEVICE void multiply(Real (&sums)[GATES], const Factors &factors, int turn) const
    {
        const Rows *rows = (const Rows *)factors.received() + threadIdx.x % LANES;
        Real parts[END - FIRST][ROWS] = {};
        auto add = [&](const Gates gates, const Rows factor) {
            EACH(gate, END - FIRST)
                EACH(row, ROWS)
                    parts[gate][row] += T::widen(gates.items[FIRST + gate]) * factor.items[row];
        };
        _Pragma("unroll 8") for (int i = KEPT; i < DEPTH; i++) add(from_memory(turn, i), rows[i * LANES]);
        _Pragma("unroll 8") for (int i = 0; i < KEPT; i++) add(kept[(i * TURNS + turn) * THREADS], rows[i * LANES]);
        /* Lanes trade halves of their rows until each has one, and then add up that. */
        EACH(gate, END - FIRST) {
            Real *part = parts[gate];
            _Pragma("unroll") for (int half = ROWS / 2; half; half /= 2)
            {
                const bool is_upper = threadIdx.x & half;
                EACH(row, half) {
                    const Real low = part[row], high = part[row + half];
                    part[row] = (is_upper ? high : low) + __shfl_xor_sync(~0U, is_upper ? low : high, half);
                }
            }
            _Pragma("unroll") for (int bit = ROWS; bit < LANES; bit *= 2) part[0] += __shfl_xor_sync(~0U, part[0], bit);
            sums[FIRST + gate] = part[0];
        }
    }
};

/* The lanes that have the same cell send it to different blocks. */
DEVICE void send(const Factors &factors, int turn, Real factor)
{
    const int offset = (unit_at(turn) * ROWS + threadIdx.x % ROWS) * sizeof factor;
    for (int block = threadIdx.x % LANES / ROWS; block < CLUSTER; block += LANES / ROWS)
        factors.send_to(block, offset, rounded<T>(factor));
}

/* A few turns keep their cells in registers. */
#define EACH_TURN _Pragma("unroll (TURNS > 2 ? 1 : TURNS)") for (int turn = 0; turn < TURNS; turn++)

KERNEL IN_CLUSTERS __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Arguments args)
{
    extern __shared__ __align__(16) char room[];
    const Share share = {args};
    const int lane = threadIdx.x % LANES;
    Factors factors = {room};
    const Weights weights = {share, (Gates *)(room + Factors::ROOM) + threadIdx.x};
    await_last_kernel();
    weights.load();
    factors.open();

    Cell cells[TURNS];
    EACH_TURN {
        cells[turn].start(share, share.first_row + lane % ROWS, unit_at(turn));
        send(factors, turn, cells[turn].factor());
    }
    for (Index step = 0; step < args.steps; step++) {
        Real inputs[TURNS][GATES], sums[TURNS][GATES];
        EACH_TURN {
            EACH(gate, GATES) {
                inputs[turn][gate] = load<T>(share.input_address(step, cells[turn].row, gate, cells[turn].unit), 0);
                share.fetch_ahead(step, cells[turn].row, gate, cells[turn].unit);
            }
        }
        factors.receive();
        if constexpr (MULTIPLIES_TWICE) {
            EACH_TURN {
                weights.multiply<0, GATE_NEW>(sums[turn], factors, turn);
                send(factors, turn, cells[turn].reset_factor(share, inputs[turn], sums[turn]));
            }
            factors.receive();
        }
        EACH_TURN {
            weights.multiply<MULTIPLIES_TWICE ? GATE_NEW : 0, GATES>(sums[turn], factors, turn);
            cells[turn].advance(share, share.time(step), inputs[turn], sums[turn]);
            send(factors, turn, cells[turn].factor());
            if (lane < ROWS)
                cells[turn].write_output(share, share.time(step));
        }
    }
    allow_next_kernel(); /* Any sooner, its blocks would wait beside these. */
    EACH_TURN {
        if (lane < ROWS)
            cells[turn].write_states(share);
    }
    factors.receive(); /* No block may end while another writes to it. */
}
