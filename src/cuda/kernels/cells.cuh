/* The cells of recurrent layers, and how a cluster's blocks pass states to each other. A cluster takes ROWS rows of the
 * batch in one direction. emit/recurrence.c generates the constants, the arguments and `activation`. */
#pragma once
#include "barriers.cuh"

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

using Real = Held<T>;

enum { RNN = 1, GRU = 3, LSTM = 4 };
enum { GATE_UPDATE, GATE_RESET, GATE_NEW };
enum { GATE_INPUT, GATE_OUTPUT, GATE_FORGET, GATE_CELL };
enum { ACTIVATES_GATES, ACTIVATES_CANDIDATE, ACTIVATES_OUTPUT };

constexpr int TERMS = GATES == LSTM ? 3 : 1;

/* A cluster's part of the layer. */
struct Share {
    const Arguments &args;
    int direction = blockIdx.x / CLUSTER % DIRECTIONS;
    Index first_row = blockIdx.x / CLUSTER / DIRECTIONS * ROWS;

    DEVICE Index time(Index step) const
    {
        return IS_REVERSED || direction ? args.steps - 1 - step : step;
    }
    /* The number of a step's row of the inputs or of the result. */
    DEVICE Index place(Index time, Index row) const
    {
        return time * args.step_stride + row * args.row_stride + direction;
    }
    DEVICE Index weight_row(int gate, int unit) const
    {
        return Index((direction * GATES + gate) * UNITS + unit) * UNITS;
    }
    DEVICE const char *input_address(Index step, Index row, int gate, int unit) const
    {
        return args.inputs + i64((place(time(step), row) * GATES + gate) * UNITS + unit) * SIZE<T>;
    }
    /* Brings an input into L2, long before its step. */
    DEVICE void fetch_ahead(Index step, Index row, int gate, int unit) const
    {
        constexpr int STEPS_AHEAD = 8;
        if (step + STEPS_AHEAD < args.steps)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(input_address(step + STEPS_AHEAD, row, gate, unit)));
    }
    DEVICE Real activate(int which, Real x) const
    {
        if (CLIPS && which != ACTIVATES_OUTPUT)
            x = scalar::min<T>(scalar::max<T>(x, -args.clip), args.clip);
        return activation(args, direction, which, x);
    }
};

/* One unit of one row. One that only pads a tile reads as the nearest that exists, and gives zero. */
struct Cell {
    Index row;
    int unit;
    bool exists;
    Index length;
    Real terms[TERMS], hidden, memory;

    DEVICE void start(const Share &share, Index its_row, int its_unit)
    {
        const Arguments &args = share.args;
        exists = its_row < args.batch && its_unit < UNITS;
        row = min(its_row, args.batch - 1);
        unit = min(its_unit, UNITS - 1);
        length = HAS_LENGTHS ? load<I64>(args.lengths, row) : args.steps;
        EACH(i, TERMS)
            terms[i] = HAS_TERMS ? load<T>(args.terms, (share.direction * TERMS + i) * UNITS + unit) : 0;
        const Index at = (share.direction * args.batch + row) * UNITS + unit;
        hidden = HAS_HIDDEN ? load<T>(args.hidden, at) : 0;
        memory = HAS_MEMORY ? load<T>(args.memory, at) : 0;
    }

    /* What the weights multiply. */
    DEVICE Real factor() const
    {
        return exists ? hidden : 0;
    }
    DEVICE Real reset_factor(const Share &share, const Real (&inputs)[GATES], const Real (&sums)[GATES]) const
    {
        return exists ? open(share, inputs, sums, GATE_RESET) * hidden : 0;
    }

    DEVICE Real open(const Share &share, const Real *inputs, const Real *sums, int gate) const
    {
        const Real sum = inputs[gate] + sums[gate];
        return share.activate(ACTIVATES_GATES, HAS_TERMS && GATES == LSTM ? sum + terms[gate] * memory : sum);
    }

    DEVICE bool is_active(Index time) const
    {
        return !HAS_LENGTHS || time < length;
    }

    /* `sums` are the products of the weights. */
    DEVICE void advance(const Share &share, Index time, const Real *inputs, const Real *sums)
    {
        const Real old_memory = memory;
        Real next;
        if constexpr (GATES == LSTM) {
            const Real admit = open(share, inputs, sums, GATE_INPUT);
            const Real retain = FORGETS_BY_INPUT ? 1 - admit : open(share, inputs, sums, GATE_FORGET);
            memory = retain * memory + admit * share.activate(ACTIVATES_CANDIDATE, inputs[GATE_CELL] + sums[GATE_CELL]);
            next = open(share, inputs, sums, GATE_OUTPUT) * share.activate(ACTIVATES_OUTPUT, memory);
        } else if constexpr (GATES == GRU) {
            const Real update = open(share, inputs, sums, GATE_UPDATE);
            Real recalled = HAS_TERMS ? sums[GATE_NEW] + terms[0] : sums[GATE_NEW];
            if (!MULTIPLIES_TWICE)
                recalled *= open(share, inputs, sums, GATE_RESET);
            next = (1 - update) * share.activate(ACTIVATES_CANDIDATE, inputs[GATE_NEW] + recalled) + update * hidden;
        } else {
            next = open(share, inputs, sums, 0);
        }
        hidden = is_active(time) ? next : hidden;
        memory = is_active(time) ? memory : old_memory;
    }

    DEVICE void write(const Share &share, Index place, Real value) const
    {
        if (exists)
            store<T>(share.args.result, place * UNITS + unit, value);
    }
    DEVICE void write_output(const Share &share, Index time) const
    {
        write(share, share.place(time, row), is_active(time) ? hidden : 0);
    }
    DEVICE void write_states(const Share &share) const
    {
        EACH(state, GATES == LSTM ? 2 : 1)
            write(share, ((share.args.steps + state) * share.args.batch + row) * DIRECTIONS + share.direction,
                  state ? memory : hidden);
    }
};

/* Each block has two buffers of BYTES for all the units' factors, and reads one while the other fills. In each round
 * every warp sends a part, and every byte is sent once. So no warp can be two rounds ahead of another. */
template <int BYTES> struct Exchange {
    static constexpr int ROOM = 2 * BYTES + 16; /* with a barrier for each */
    char *room;
    u32 round = 0;

    DEVICE u32 barrier(u32 which) const
    {
        return __cvta_generic_to_shared(room) + 2 * BYTES + which % 2 * 8;
    }
    DEVICE const char *received() const
    {
        return room + (round - 1) % 2 * BYTES;
    }

    DEVICE void open() const
    {
#if CLUSTER > 1
        if (threadIdx.x == 0) {
            barrier_init(barrier(0), 1);
            barrier_init(barrier(1), 1);
            publish_barriers();
        }
        __syncwarp();
        PTX("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
#endif
    }

    static DEVICE u32 in_block(u32 address, int block)
    {
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
        return address;
    }

    template <class Word> DEVICE void send_to(int block, int offset, Word word) const
    {
        char *own = room + round % 2 * BYTES + offset;
#if CLUSTER > 1
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        const u32 to = in_block(__cvta_generic_to_shared(own), block), signal = in_block(barrier(round), block);
        const u32 *words = (const u32 *)&word;
        if constexpr (sizeof word == 4)
            PTX(SEND ".b32 [%0], %2, [%1];", "r"(to), "r"(signal), "r"(words[0]));
        else
            PTX(SEND ".v2.b32 [%0], {%2, %3}, [%1];", "r"(to), "r"(signal), "r"(words[0]), "r"(words[1]));
#else
        *(Word *)own = word;
#endif
    }

    DEVICE void receive()
    {
#if CLUSTER > 1
        if (threadIdx.x == 0)
            barrier_expect(barrier(round), BYTES);
        barrier_wait(barrier(round), round / 2 % 2);
        __syncwarp();
#else
        __syncthreads();
#endif
        round++;
    }
};
