/* Depthwise convolutions whose weights fit in a thread's registers, as it slides down the image. */
#include <math.h>

#include "cuda/emit/costs.h"
#include "cuda/emit/epilogue.h"
#include "cuda/emit/operands.h"

enum { THREADS = 128, MOST_TABLES = 2, REGISTER_FILE = 512 /* for each thread of one block */ };

static bool applies(const Problem *problem)
{
    const Kernel *kernel = problem->kernel;
    if (!is_depthwise(kernel) || kernel->space.rank != 4 || depthwise_refusal(problem))
        return false;
    for (int direction = 0; direction < 2; direction++) {
        const Window window = window_along(kernel, direction);
        if (window.stride > 2 || (window.stride > 1 && window.dilation > 1))
            return false;
    }
    /* The distance between pixels is a constant in the text, so it must not depend on the image's size. */
    const int64_t *strides = kernel->operands[0].access.strides;
    return window_along(kernel, 1).taps > 1 && strides[2] <= strides[1];
}

typedef struct Share {
    int pixels, run;
} Share;

/* Of a row, for each thread: the tactics. */
static const Share SHARES[] = {{4, 4}, {2, 4}, {7, 2}, {4, 2}, {2, 2}, {7, 1}, {2, 1}};

/* How the threads share an image. */
typedef struct Sliding {
    Window across, down;
    int run, pixels, blocks_together;
    int64_t spans, bands, band_rows, threads;
} Sliding;

static int64_t span_of(const Sliding *s)
{
    return (s->pixels - 1) * s->across.stride + s->across.taps;
}

static int64_t open_rows(const Sliding *s)
{
    return ceil_div(s->down.taps, s->down.stride);
}

/* Bands are as short as one wave of blocks allows. */
static Sliding lay_out(const Problem *problem, const Share *share)
{
    const Kernel *kernel = problem->kernel;
    const int run = share->run, pixels = share->pixels;
    enum { OTHER_REGISTERS = 36, MOST_BLOCKS = 8 };
    Sliding s = {window_along(kernel, 0), window_along(kernel, 1), run, pixels};
    const int64_t loaded =
        s.down.stride * span_of(&s) * ceil_div((int64_t)run * dtype_size(kernel->operands[0].type), 4);
    const int64_t floats =
        s.across.taps * s.down.taps + open_rows(&s) * pixels + span_of(&s) + epilogue_needs(kernel, MOST_TABLES).tables;
    s.blocks_together = (int)min_i64(REGISTER_FILE / round_up(run * floats + loaded + OTHER_REGISTERS, 8), MOST_BLOCKS);
    const int64_t rows = ceil_div(s.down.outputs, s.down.dilation);
    s.spans = ceil_div(ceil_div(s.across.outputs, s.across.dilation), pixels);
    const int64_t of_band = kernel->space.dims[0] * s.down.dilation * s.spans * s.across.dilation *
                            ceil_div(from_last(&kernel->space, 0), run);
    const int64_t room = (int64_t)problem->hardware->multiprocessors * s.blocks_together * THREADS;
    s.band_rows = min_i64(rows, max_i64(ceil_div(rows, max_i64(room / of_band, 1)), 2));
    s.bands = ceil_div(rows, s.band_rows);
    s.threads = s.bands * of_band;
    return s;
}

static double estimate(const Problem *problem, const Sliding *s)
{
    const double latency = 900, least_a_turn = 500, issue_share = 0.7; /* the first two are in clocks */
    const double operations = epilogue_needs(problem->kernel, MOST_TABLES).operations;
    const double taps = (double)(s->across.taps * s->down.taps), turns = (double)(s->band_rows + open_rows(s) - 1);
    const double a_turn = 20 + (double)(s->down.stride * span_of(s) * (2 + s->run));
    const double an_output = s->pixels * (5 + s->run * (taps + 1.7 * operations));
    const double instructions = 100 + taps * (2 + s->run) + turns * a_turn + (double)s->band_rows * an_output;
    /* A block has a warp on each of the four schedulers. */
    const int64_t blocks = ceil_div(ceil_div(s->threads, THREADS), problem->hardware->multiprocessors);
    const double waves = (double)ceil_div(blocks, s->blocks_together);
    const double clocks = overlapped((double)blocks * instructions / issue_share,
                                     waves * (2 * latency + fmax(turns * least_a_turn, 1.5 * instructions)));
    return LAUNCH_MICROSECONDS + overlapped(clocks_in_microseconds(problem, clocks), memory_microseconds(problem));
}

static void offer(const Problem *problem, Tactics *tactics)
{
    enum { LONGEST_SPAN = 32 };
    const int64_t aligned = aligned_channels(&problem->kernel->operands[0]);
    for (int i = 0; i < COUNT_OF(SHARES); i++) {
        const Sliding s = lay_out(problem, &SHARES[i]);
        if (s.run <= aligned && s.blocks_together >= 2 && span_of(&s) <= LONGEST_SPAN)
            add_tactic(tactics, i, estimate(problem, &s), "%d pixels of %d", s.pixels, s.run);
    }
}

/* Where a row takes too little work to hide the next one's way from memory. */
static bool fetches_ahead(const Sliding *s)
{
    return s->run > 1 && s->across.taps * s->down.taps * s->pixels * s->run <= 200 &&
           (s->across.stride == 1 || s->pixels == 2);
}

static void write_kernel(Draft *draft, const Tactic *tactic)
{
    const Operand *x = &draft->kernel->operands[0];
    const Problem problem = draft_problem(draft);
    const Sliding s = lay_out(&problem, &SHARES[tactic->setting]);
    draft->template = "depthwise_sliding.cu";
    draft->threads = THREADS;
    draft->blocks = ceil_div(s.threads, THREADS);
    draft->packing = PACKED_BY_TAP;
    define_type(draft, "In", x->type);
    define(draft, "AHEAD", fetches_ahead(&s) ? 2 : 0);
    define(draft, "SKIPS", s.down.taps > 3);
    define(draft, "PIXELS", s.pixels);
    define(draft, "X_TAPS", s.across.taps);
    define(draft, "Y_TAPS", s.down.taps);
    define(draft, "X_STRIDE", s.across.stride);
    define(draft, "Y_STRIDE", s.down.stride);
    define(draft, "BLOCKS_TOGETHER", s.blocks_together);
    add_address(draft, "image", x->buffer, x->type, x->access.offset);
    add_address(draft, "weights", PACKED_WEIGHTS, x->type, 0);
    add_mirror(draft, draft->blocks);
    add_index(draft, "threads", s.threads);
    define(draft, "CHANNELS", x->shape.dims[3]);
    add_index(draft, "width", x->shape.dims[2]);
    add_index(draft, "height", x->shape.dims[1]);
    define(draft, "X_PITCH", x->access.strides[2]);
    add_index(draft, "y_pitch", x->access.strides[1]);
    add_index(draft, "image_pitch", x->access.strides[0]);
    add_index(draft, "x_first", s.across.lower);
    add_index(draft, "y_first", s.down.lower);
    add_index(draft, "x_outputs", s.across.outputs);
    add_index(draft, "y_outputs", s.down.outputs);
    add_index(draft, "band_rows", s.band_rows);
    add_extent(draft, "runs", x->shape.dims[3] / s.run);
    add_extent(draft, "spans", s.spans);
    add_extent(draft, "bands", s.bands);
    define(draft, "X_DILATION", s.across.dilation);
    define(draft, "Y_DILATION", s.down.dilation);
    write_epilogue(draft, s.run, MOST_TABLES);
}

const Family depthwise_sliding_family = {
    "depthwise-sliding", applies, .wants_layout = depthwise_wants_layout, offer, write_kernel, .schedule = "sliding"};
