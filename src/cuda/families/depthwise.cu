/* Depthwise convolutions in one or two dimensions. A thread takes a run of channels of a few neighbouring pixels, so
 * that it loads each input once for all the taps of a row.
 *
 * Generated: the epilogue (see cuda/emit/epilogue.h), In, PIXELS, and X_TAPS, X_STRIDE and X_DILATION for the width.
 * The weights are packed as [taps, channels]. */
constexpr int THREADS = 128, SPAN = (PIXELS - 1) * X_STRIDE + (X_TAPS - 1) * X_DILATION + 1;

/* The tap through which an output pixel reads place i of the span, or -1. */
DEVICE constexpr int tap_between(int pixel, int i)
{
    const int distance = i - pixel * X_STRIDE;
    return distance >= 0 && distance % X_DILATION == 0 && distance / X_DILATION < X_TAPS ? distance / X_DILATION : -1;
}

DEVICE void add_row(const Arguments &args, Held<Sum> (&sums)[PIXELS][RUN], Index start, Index x, Index first_weight)
{
    Run<In, RUN> values[SPAN] = {}, weights[X_TAPS];
    EACH(i, SPAN)
        if (is_below(x + i, args.width))
            values[i] = load_run<In, RUN>(args.image, start + (x + i) * args.x_pitch);
    EACH(tap, X_TAPS)
        weights[tap] = load_run<In, RUN>(args.weights, first_weight + tap * args.channels);
    EACH(i, SPAN)
        EACH(pixel, PIXELS)
            EACH(e, tap_between(pixel, i) < 0 ? 0 : RUN)
                sums[pixel][e] += Held<Sum>(values[i][e]) * Held<Sum>(weights[tap_between(pixel, i)][e]);
}

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    const u64 number = u64(mirrored(blockIdx.x, args.mirror)) * THREADS + threadIdx.x;
    allow_next_kernel();
    await_last_kernel();
    if (number >= args.threads)
        return;
    Index image = number;
    const Index channel = peel(image, args.runs) * RUN, x = peel(image, args.spans) * PIXELS;
    const Index first_row = image * args.x_outputs + x, y = peel(image, args.y_outputs);

    Held<Sum> sums[PIXELS][RUN] = {};
    for (Index tap = 0, at = y * args.y_stride + args.y_first; tap < args.y_taps; tap++, at += args.y_dilation)
        if (is_below(at, args.height))
            add_row(args, sums, image * args.image_pitch + at * args.y_pitch + channel, x * X_STRIDE + args.x_first,
                    tap * X_TAPS * args.channels + channel);

    Fetched fetched[PIXELS];
    EACH(pixel, PIXELS)
        fetched[pixel] = fetch(args, first_row + (x + pixel < args.x_outputs ? pixel : 0), channel);
    EACH(pixel, PIXELS)
        if (x + pixel < args.x_outputs)
            finish(args, first_row + pixel, channel, sums[pixel], {}, fetched[pixel]);
}
