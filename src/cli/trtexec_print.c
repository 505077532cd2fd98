/* trtexec's summary lines and JSON exports, which scripts read. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "trtexec.h"

enum { LONGEST_LINE = 2048, MOST_AVERAGES = 100 };

__attribute__((format(printf, 1, 2))) static void print_info(const char *format, ...)
{
    char stamp[32], line[LONGEST_LINE];
    strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime(&(time_t){time(NULL)}));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    printf("[%s] [I] ", stamp);
    print_safely(stdout, line);
    puts("");
}

/* Takes the value. */
static kiln_status export(const Session *session, json_t *value, const char *path, kiln_error *err)
{
    char *contents = path ? json_dumps(value, JSON_INDENT(1) | JSON_REAL_PRECISION(9)) : NULL;
    json_decref(value);
    if (!path)
        return KILN_OK;
    const kiln_status status = contents ? kiln_save_text(session->engine, path, contents, session->options[BENCH], err)
                                        : fail(err, KILN_NO_MEMORY, "out of memory");
    free(contents);
    return status;
}

/* Of strings or numbers. */
static json_t *joined(const json_t *list, const char *separator)
{
    const json_t *item;
    json_t *whole = json_string("");
    EACH(item, list) {
        const char *before = json_string_value(whole), *gap = item_at ? separator : "";
        json_t *longer = json_is_string(item) ? json_sprintf("%s%s%s", before, gap, json_string_value(item))
                                              : json_sprintf("%s%s%lld", before, gap, json_integer_value(item));
        json_decref(whole);
        whole = longer;
    }
    return whole;
}

/* ---- Times ---- */

static json_t *describe_runs(const json_t *trace)
{
    const json_t *run;
    json_t *runs = json_array();
    EACH(run, trace) {
        const double queued = number(run, "enqueue_start_ms"), start = number(run, "start_ms"),
                     in = number(run, "upload_ms"), compute = number(run, "compute_ms"),
                     out = number(run, "download_ms"), done = start + in + compute;
        json_array_append_new(runs,
                              json_pack("{sf sf sf sf sf sf sf sf sf sf sf sf sf}", "startEnqMs", queued, "endEnqMs",
                                        queued + number(run, "enqueue_ms"), "startH2dMs", start, "endH2dMs", start + in,
                                        "startComputeMs", start + in, "endComputeMs", done, "startD2hMs", done,
                                        "endD2hMs", done + out, "h2dMs", in, "computeMs", compute, "d2hMs", out,
                                        "latencyMs", in + compute + out, "enqueueMs", number(run, "enqueue_ms")));
    }
    return runs;
}

static double sum_of(const json_t *runs, size_t first, size_t count, const char *key)
{
    double sum = 0;
    for (size_t i = first; i < first + count; i++)
        sum += number(json_array_get(runs, i), key);
    return sum;
}

static int compare_numbers(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* `times` has room for every run. */
static void print_statistics(const char *label, const json_t *runs, const char *key, const char *percentiles,
                             double *times)
{
    const size_t count = json_array_size(runs);
    for (size_t i = 0; i < count; i++)
        times[i] = number(json_array_get(runs, i), key);
    qsort(times, count, sizeof *times, compare_numbers);
    char tail[LONGEST_LINE / 2] = "";
    for (char *end; *percentiles; percentiles = end + (*end != 0)) {
        const double share = fmin(100, fmax(0, strtod(percentiles, &end)));
        snprintf(tail + strlen(tail), sizeof tail - strlen(tail), ", percentile(%g%%) = %g ms", share,
                 times[(size_t)fmax(0, ceil(share / 100 * (double)count) - 1)]);
    }
    print_info("%s: min = %g ms, max = %g ms, mean = %g ms, median = %g ms%s", label, times[0], times[count - 1],
               sum_of(runs, 0, count, key) / (double)count, (times[(count - 1) / 2] + times[count / 2]) / 2, tail);
}

static kiln_status print_summary(const Session *session, const json_t *report, const json_t *runs, kiln_error *err)
{
    static const char *const rows[][2] = {{"Latency", "latencyMs"},
                                          {"Enqueue Time", "enqueueMs"},
                                          {"H2D Latency", "h2dMs"},
                                          {"GPU Compute Time", "computeMs"},
                                          {"D2H Latency", "d2hMs"}};
    const char *averaged = session->flags[AVERAGED_RUNS], *percentiles = session->flags[PERCENTILES];
    const size_t count = json_array_size(runs), each = (size_t)fmax(1, averaged ? strtod(averaged, NULL) : 10);
    double *times = count ? calloc(count, sizeof *times) : NULL;
    if (!times)
        return fail(err, KILN_NO_MEMORY, "out of memory");
    print_info("=== Trace details ===");
    const size_t shown = count < MOST_AVERAGES * each ? count : MOST_AVERAGES * each;
    for (size_t first = 0; first + each <= shown; first += each)
        print_info("Average on %zu runs - GPU latency: %g ms - Host latency: %g ms (enqueue %g ms)", each,
                   sum_of(runs, first, each, "computeMs") / (double)each,
                   sum_of(runs, first, each, "latencyMs") / (double)each,
                   sum_of(runs, first, each, "enqueueMs") / (double)each);
    print_info("=== Performance summary ===");
    print_info("Throughput: %g qps", (double)count / number(report, "seconds"));
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        print_statistics(rows[i][0], runs, rows[i][1], percentiles ? percentiles : "90,95,99", times);
    print_info("Total Host Walltime: %g s", number(report, "seconds"));
    print_info("Total GPU Compute Time: %g s", sum_of(runs, 0, count, "computeMs") * 1e-3);
    free(times);
    return KILN_OK;
}

/* ---- Layers and outputs ---- */

static kiln_status present_profile(const Session *session, const json_t *kernels, kiln_error *err)
{
    const json_t *kernel;
    json_t *rows = json_pack("[{sO?}]", "count", json_object_get(json_array_get(kernels, 0), "calls"));
    const bool prints = session->flags[DUMP_PROFILE];
    const size_t count = json_array_size(kernels);
    if (prints) {
        print_info("=== Profile (%.0f iterations ) ===", count ? number(json_array_get(kernels, 0), "calls") : 0);
        print_info("%11s %12s %12s %9s   Layer", "Time(ms)", "Avg.(ms)", "Median(ms)", "Time(%)");
    }
    EACH(kernel, kernels) {
        json_t *name = joined(json_object_get(kernel, "nodes"), " + ");
        const double total = number(kernel, "total_ms"), mean = number(kernel, "mean_ms"),
                     median = number(kernel, "median_ms"), share = 100 * number(kernel, "share");
        if (prints)
            print_info("%11.2f %12.4f %12.4f %9.1f   %s", total, mean, median, share, json_string_value(name));
        json_array_append_new(rows, json_pack("{so sf sf sf sf}", "name", name, "timeMs", total, "averageMs", mean,
                                              "medianMs", median, "percentage", share));
    }
    if (prints)
        print_info("%11.2f %12.4f %12.4f %9.1f   Total", sum_of(kernels, 0, count, "total_ms"),
                   sum_of(kernels, 0, count, "mean_ms"), sum_of(kernels, 0, count, "median_ms"), 100.0);
    return export(session, rows, session->flags[EXPORT_PROFILE], err);
}

static kiln_status present_outputs(const Session *session, const json_t *outputs, kiln_error *err)
{
    const json_t *output, *value;
    json_t *rows = json_array();
    if (session->flags[DUMP_OUTPUT])
        print_info("Output Tensors:");
    EACH(output, outputs) {
        json_t *shape = joined(json_object_get(output, "shape"), "x"), *values = json_object_get(output, "values");
        json_array_append_new(
            rows, json_pack("{ss so sO}", "name", text(output, "name"), "dimensions", shape, "values", values));
        if (!session->flags[DUMP_OUTPUT])
            continue;
        print_info("%s: (%s)", text(output, "name"), json_string_value(shape));
        EACH(value, values)
            printf("%s%g", value_at ? " " : "", json_is_number(value) ? json_number_value(value) : NAN);
        puts("");
    }
    return export(session, rows, session->flags[EXPORT_OUTPUT], err);
}

kiln_status present_timing(const Session *session, const json_t *report, kiln_error *err)
{
    json_t *runs = describe_runs(json_object_get(report, "trace"));
    kiln_status status = print_summary(session, report, runs, err);
    const kiln_status exported = export(session, runs, status ? NULL : session->flags[EXPORT_TIMES], err);
    status = status ? status : exported;
    status = status ? status : present_outputs(session, json_object_get(report, "outputs"), err);
    return status ? status : present_profile(session, json_object_get(report, "profile"), err);
}

kiln_status present_layers(const Session *session, const json_t *report, kiln_error *err)
{
    const json_t *item;
    json_t *layers = json_array(), *bindings = json_array();
    if (session->flags[DUMP_LAYERS])
        print_info("Layers:");
    EACH(item, json_object_get(report, "kernels")) {
        json_t *name = joined(json_object_get(item, "nodes"), " + ");
        if (session->flags[DUMP_LAYERS])
            print_info("Name: %s, LayerType: %s, Precision: %s", json_string_value(name), text(item, "kind"),
                       text(item, "precision"));
        json_array_append_new(layers, json_pack("{so ss ss}", "Name", name, "LayerType", text(item, "kind"),
                                                "Precision", text(item, "precision")));
    }
    for (int i = 0; i < 2; i++)
        EACH(item, json_object_get(report, i ? "outputs" : "inputs"))
            json_array_append(bindings, json_object_get(item, "name"));
    return export(session, json_pack("{so so}", "Layers", layers, "Bindings", bindings), session->flags[EXPORT_LAYERS],
                  err);
}
