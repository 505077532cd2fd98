#include "print.h"

#include <string.h>

#include "console.h"
#include "fields.h"

static void print_name(const char *name, int width)
{
    print_safely(stdout, name);
    printf("%*s", width > (int)strlen(name) ? width - (int)strlen(name) : 0, "");
}

static void print_shape(const json_t *shape)
{
    const json_t *extent;
    fputs(json_is_array(shape) ? "[" : "[...", stdout);
    EACH(extent, shape) {
        fputs(extent_at ? ", " : "", stdout);
        if (json_is_string(extent))
            print_name(json_string_value(extent), 0);
        else
            printf("%lld", json_integer_value(extent));
    }
    fputs("]", stdout);
}

static void print_shapes(const char *label, json_t *shapes)
{
    fputs(label, stdout);
    for (void *at = json_object_iter(shapes); at; at = json_object_iter_next(shapes, at)) {
        fputs(" ", stdout);
        print_name(json_object_iter_key(at), 0);
        print_shape(json_object_iter_value(at));
    }
    fputs("\n", stdout);
}

/* A long list is cut to its ends. */
static void print_nodes(const json_t *nodes, size_t most)
{
    const json_t *node;
    const size_t count = json_array_size(nodes);
    EACH(node, nodes) {
        if (count > most && node_at == most - 1)
            printf(", (%zu more)", count - most);
        if (count <= most || node_at < most - 1 || node_at == count - 1) {
            fputs(node_at ? ", " : "", stdout);
            print_name(json_string_value(node), 0);
        }
    }
    fputs("\n", stdout);
}

static void print_kernel(const json_t *kernel, int most_nodes)
{
    const json_t *refusal = json_object_get(kernel, "refusal");
    char label[64];
    snprintf(label, sizeof label, "%s %s", text(kernel, "family"), text(kernel, "tactic"));
    printf("  %-9s %-5s %-30s ", text(kernel, "kind"), text(kernel, "precision"), label);
    print_nodes(json_object_get(kernel, "nodes"), most_nodes);
    if (json_is_object(refusal))
        printf("      not %s: %s\n", text(refusal, "family"), text(refusal, "reason"));
}

void print_json(json_t *report)
{
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10));
    fputs("\n", stdout);
}

/* ---- Accuracy ---- */

static void print_bad_scales(const json_t *scales, const char *label)
{
    enum { MOST_SHOWN = 8 };
    const json_t *scale;
    if (json_array_size(scales))
        printf("%s%zu scale(s) that do not suit this data, from the input on:\n", label, json_array_size(scales));
    EACH(scale, scales) {
        if (scale_at == MOST_SHOWN)
            break;
        fputs("  ", stdout);
        print_name(text(scale, "tensor"), 24);
        const bool clips = !strcmp(text(scale, "fault"), "clips");
        printf(" %.3g to %.3g %s %.1f%% of %s\n", number(scale, "lowest"), number(scale, "highest"),
               clips ? "clips" : "is used for only", 100 * number(scale, clips ? "clipped" : "used"),
               clips ? "the values" : "its range");
    }
}

/* Each rule once, with the nodes that break it. */
static void print_refusals(const json_t *refusals)
{
    const json_t *refusal, *other;
    json_t *shown = json_object();
    EACH(refusal, refusals) {
        if (json_object_get(shown, text(refusal, "rule")))
            continue;
        json_t *nodes = json_array();
        json_object_set_new(shown, text(refusal, "rule"), nodes);
        EACH(other, refusals)
            if (!strcmp(text(other, "rule"), text(refusal, "rule")))
                json_array_append(nodes, json_object_get(other, "node"));
        printf("TensorRT's rule %s is broken: %s\n", text(refusal, "rule"), text(refusal, "problem"));
        if (*text(refusal, "message"))
            printf("  It would say: %s\n", text(refusal, "message"));
        printf("  Fix: %s\n  Nodes: ", text(refusal, "fix"));
        print_nodes(nodes, SIZE_MAX);
    }
    if (refusals && !json_array_size(refusals))
        puts("None of TensorRT's rules for quantized models is broken.");
    json_decref(shown);
}

static void print_layers(const json_t *report)
{
    const json_t *fault = json_object_get(report, "first_fault"), *suspects = json_object_get(report, "suspects"),
                 *suspect;
    if (!json_object_get(report, "layers"))
        return;
    printf("Compared %zu tensors. ", json_array_size(json_object_get(report, "layers")));
    if (!json_is_object(fault)) {
        puts("None differs.");
        return;
    }
    fputs("The error starts at ", stdout);
    print_name(text(fault, *text(fault, "node") ? "node" : "tensor"), 0);
    fputs(" (", stdout);
    print_name(text(fault, "operator"), 0);
    printf("), by %s: rel goes from %.3g to %.3g.\n", text(fault, "cause"), number(fault, "rel_before"),
           number(fault, "rel"));
    printf("%6s %14s  %-9s Nodes\n", "Cost", "rel if widened", "Cause");
    EACH(suspect, suspects) {
        printf("%5.0f%% %14.3g  %-9s ", 100 * number(suspect, "cost"), number(suspect, "rel_if_widened"),
               text(suspect, "cause"));
        if (*text(suspect, "rule")) {
            fputs("Should be FP32, since ", stdout);
            print_name(text(suspect, "rule"), 0);
            fputs(": ", stdout);
        }
        print_nodes(json_object_get(suspect, "nodes"), 3);
    }
}

static const char *const METRICS[] = {"nrmse", "rel", "l0", "l1", "l2", "linf", "cos", "top1"};
enum { METRIC_COLUMNS = sizeof METRICS / sizeof *METRICS };

/* An engine of an earlier release has no nrmse. */
static void print_metrics(const char *label, const json_t *measured)
{
    fputs("\n", stdout);
    print_name(label, 24);
    for (int i = 0; i < METRIC_COLUMNS; i++) {
        if (json_object_get(measured, METRICS[i]))
            printf(" %9.3g", number(measured, METRICS[i]));
        else
            printf(" %9s", "-");
    }
}

static void print_output(const json_t *output)
{
    const json_t *replayed = json_object_get(output, "replayed"), *judged = replayed ? replayed : output, *sample;
    const char *kind = text(output, "kind");
    print_metrics(text(output, "name"), output);
    if (*text(output, "choice"))
        printf("  %s a choice", text(output, "choice"));
    if (!strcmp(kind, "labels") && isfinite(number(output, "mismatch")))
        printf("\n  %.1f%% of the labels agree by position", 100 * (1 - number(output, "mismatch")));
    if (isfinite(number(output, "agreement")))
        printf(", %.1f%% agree in any order", 100 * number(output, "agreement"));
    if (replayed)
        print_metrics("  with choices replayed", replayed);
    if (!strcmp(kind, "scores"))
        printf("\n  Top-1 agrees in %.1f%% of the rows, near ties aside; KL is %.3g",
               100 * (1 - number(judged, "mismatch")), number(judged, "kl"));
    if (json_object_get(judged, "rowcos"))
        printf("\n  The rows' mean cosine is %.6f", 1 - number(judged, "rowcos"));
    EACH(sample, json_object_get(judged, "worst_samples")) {
        fputs(sample_at ? ", " : "\n  Worst samples: ", stdout);
        print_name(text(sample, "file"), 0);
        if (json_object_get(sample, "row"))
            printf(" row %.0f", number(sample, "row"));
        printf(" (%.3g)", number(sample, "nrmse"));
    }
}

static void print_outcome(const json_t *check)
{
    if (!strcmp(text(check, "outcome"), "not checked")) {
        fputs("\nAccuracy not checked, since there is no --data. On random inputs, ", stdout);
        return;
    }
    printf("\nCheck %s on ", is_true(check, "passed") ? "passed" : "MISSED");
    if (is_true(check, "independent") && json_object_get(check, "held_out_samples"))
        printf("%.0f held-out sample(s)", number(check, "held_out_samples"));
    else
        printf("%.0f batch(es)", number(check, "batches"));
    if (!is_true(check, "verified"))
        fputs(" of random inputs", stdout);
    if (is_true(check, "passed") && *text(check, "why_not_independent"))
        fputs(", but is not independent", stdout);
    fputs(": ", stdout);
}

void print_comparison(json_t *report)
{
    const json_t *check = json_object_get(report, "check"), *output;
    print_bad_scales(json_object_get(report, "replaced_bad_scales"), "The model given had ");
    print_bad_scales(json_object_get(report, "bad_scales"), "The model has ");
    print_layers(report);
    printf("%-24s", "Output");
    for (int i = 0; i < METRIC_COLUMNS; i++)
        printf(" %9s", METRICS[i]);
    EACH(output, json_object_get(check, "outputs"))
        print_output(output);
    print_outcome(check);
    print_name(text(check, "summary"), 0);
    fputs("\n", stdout);
}

static void print_reasons(const char *label, json_t *reasons)
{
    for (void *at = json_object_iter(reasons); at; at = json_object_iter_next(reasons, at)) {
        printf("%s, since ", label);
        print_name(json_object_iter_key(at), 0);
        fputs(": ", stdout);
        print_nodes(json_object_iter_value(at), 4);
    }
}

static void print_mixes(const json_t *mixes)
{
    const json_t *mix;
    if (mixes)
        printf("%-24s %12s %12s %9s\n", "Mix", "8-bit layers",
               is_true(json_array_get(mixes, 0), "is_estimate") ? "Estimated ms" : "ms", "rel");
    EACH(mix, mixes)
        printf("%-24s %12.0f %12.3f %9.3g  %s\n", text(mix, "mix"), number(mix, "quantized_layers"),
               number(mix, "milliseconds"), number(mix, "rel"),
               is_true(mix, "chosen")   ? "chosen"
               : is_true(mix, "passed") ? "passed"
                                        : "missed");
}

static void print_precision(const json_t *report)
{
    json_t *types = json_object_get(report, "product_types");
    print_mixes(json_object_get(report, "mixes"));
    if (*text(report, "rest") && strcmp(text(report, "precision"), "auto") != 0) {
        printf("Precision: %s for %.0f of %.0f products, and %s for the rest\n", text(report, "precision"),
               number(report, "quantized_products"), number(report, "products"), text(report, "rest"));
    } else if (*text(report, "precision")) {
        printf("Precision: %s", text(report, "precision"));
        for (void *at = json_object_iter(types); at; at = json_object_iter_next(types, at))
            printf(", %lld product(s) in %s", json_integer_value(json_object_iter_value(at)), json_object_iter_key(at));
        fputs("\n", stdout);
    }
    print_reasons("Left in float", json_object_get(report, "left_in_float"));
    print_reasons("Kept in FP32", json_object_get(report, "kept_in_fp32"));
    if (json_array_size(json_object_get(report, "widened"))) {
        fputs("Widened to meet the limit: ", stdout);
        print_nodes(json_object_get(report, "widened"), 24);
    }
}

void print_lowering(json_t *report)
{
    print_precision(report);
    print_comparison(report);
    print_refusals(json_object_get(report, "tensorrt"));
    if (json_object_get(report, "latency_ms"))
        printf("Median latency: %.3f ms\n", number(json_object_get(report, "latency_ms"), "median"));
    if (*text(report, "recipe"))
        printf("Wrote the recipe %s\n", text(report, "recipe"));
    if (*text(report, "output"))
        printf("Wrote %s%s%s\n", text(report, "output"), *text(report, "target") ? " for " : "",
               text(report, "target"));
}

void print_tuning(json_t *report)
{
    const json_t *trials = json_object_get(report, "trials"), *item, *usual = NULL;
    EACH(item, json_object_get(report, "routes"))
        printf("[%zu]:%s\n", item_at, json_string_value(item));
    EACH(item, trials)
        usual = strcmp(text(item, "build_route"), text(report, "default_build_route")) ? usual : item;
    if (trials)
        printf("%5s %10s %10s %9s  Route\n", "Trial", "ms", "Final ms", "Speed-up");
    EACH(item, trials) {
        const char *key =
            isfinite(number(item, "final_time")) && isfinite(number(usual, "final_time")) ? "final_time" : "gpu_time";
        const double columns[] = {number(item, "gpu_time"), number(item, "final_time"),
                                  isfinite(number(item, key)) ? number(usual, key) / number(item, key) : INFINITY};
        printf("%5zu", item_at);
        for (int i = 0; i < 3; i++)
            isfinite(columns[i]) ? printf(" %*.4g", i < 2 ? 10 : 9, columns[i]) : printf(" %*s", i < 2 ? 10 : 9, "-");
        printf("  %s%s%s", text(item, "build_route"), item == usual ? " (default)" : "",
               is_true(item, "crash")         ? ": crashed: "
               : *text(item, "error_message") ? ": "
                                              : "");
        print_name(text(item, "error_message"), 0);
        fputs("\n", stdout);
    }
    if (json_is_string(json_object_get(report, "route")))
        printf("Pin the winner with: kiln build --route \"%s\"\n", text(report, "route"));
    if (json_object_get(report, "check"))
        print_lowering(report);
}

void print_run(json_t *report)
{
    fputs("Wrote ", stdout);
    print_nodes(json_object_get(report, "files"), 3);
}

/* ---- Timing ---- */

void print_bench(json_t *report)
{
    static const char *const columns[] = {"mean", "median", "min", "max", "p90", "p95", "p99"};
    static const char *const labels[] = {"With the graph", "Without it", "With transfers", "No graph, copies"};
    enum { COLUMNS = sizeof columns / sizeof *columns };
    const json_t *rows[] = {report, json_object_get(report, "without_graph"),
                            json_object_get(report, "with_transfers")},
                 *kernel;
    const json_t *roofline = json_object_get(report, "roofline");
    if (roofline)
        printf("%10s %9s %9s %6s %8s %8s %8s %8s  %-9s %-5s %-30s Nodes\n", "Total ms", "Mean ms", "Median ms", "Share",
               "GFLOP", "MB", "TFLOP/s", "Of limit", "Kind", "Type", "Family and tactic");
    EACH(kernel, json_object_get(report, "profile")) {
        printf("%10.3f %9.4f %9.4f %5.1f%% %8.3g %8.3g %8.2f ", number(kernel, "total_ms"), number(kernel, "mean_ms"),
               number(kernel, "median_ms"), 100 * number(kernel, "share"), number(kernel, "flops") * 1e-9,
               number(kernel, "bytes") * 1e-6, number(kernel, "tflops"));
        if (*text(kernel, "bound_by"))
            printf("%3.0f%% %s", 100 * number(kernel, "share_of_limit"),
                   strcmp(text(kernel, "bound_by"), "memory") ? "ops" : "mem");
        printf("%*s", *text(kernel, "bound_by") ? 0 : 8, "");
        print_kernel(kernel, 2);
    }
    if (roofline)
        printf("The kernels take %.3f ms one by one, and the gaps between them %.3f.", number(roofline, "kernels_ms"),
               number(roofline, "gaps_ms"));
    if (json_object_get(roofline, "floor_ms"))
        printf(" Their floors add up to %.3f.", number(roofline, "floor_ms"));
    fputs(roofline ? "\n" : "", stdout);
    print_shapes("Shapes:", json_object_get(report, "shapes"));
    printf("%-16s", "Latency in ms");
    for (int i = 0; i < COLUMNS; i++)
        printf(" %9s", columns[i]);
    printf(" %11s %6s\n", "samples/s", "runs");
    for (int row = 0; row < 3; row++) {
        if (!rows[row])
            break;
        printf("%-16s", labels[row ? row : !is_true(report, "has_graph") + 2 * is_true(report, "has_transfers")]);
        for (int i = 0; i < COLUMNS; i++)
            printf(" %9.3f", number(json_object_get(rows[row], "latency_ms"), columns[i]));
        printf(" %11.1f %6.0f\n", number(json_object_get(rows[row], "throughput"), "samples_per_second"),
               number(rows[row], "runs"));
    }
}

/* ---- Contents ---- */

static void print_ports(const char *label, const json_t *ports)
{
    const json_t *port;
    EACH(port, ports) {
        fputs(label, stdout);
        print_name(text(port, "name"), 0);
        printf(": %s", text(port, "type"));
        print_shape(json_object_get(port, "shape"));
        fputs("\n", stdout);
    }
}

static void print_plan(json_t *report)
{
    const json_t *kernels = json_object_get(report, "kernels"), *item;
    print_shapes("\nPlanned for", json_object_get(report, "planned_shapes"));
    printf("%zu kernels for %s%s; %.4g GFLOP in products; %.4g MB of workspace\n", json_array_size(kernels),
           text(report, "target"), is_true(report, "depends_on_data") ? ", by a guess at what the data decides" : "",
           number(report, "flops") * 1e-9, number(report, "workspace_bytes") * 1e-6);
    const json_t *memory = json_object_get(report, "memory");
    printf("With weights, inputs and outputs it needs %.4g MB, and %.4g MB at the largest shapes\n",
           number(json_object_get(memory, "optimal"), "total") * 1e-6,
           number(json_object_get(memory, "largest"), "total") * 1e-6);
    EACH(item, kernels)
        print_kernel(item, 3);
    EACH(item, json_object_get(report, "attention")) {
        fputs("Attention at ", stdout);
        print_name(text(item, "node"), 0);
        printf(is_true(item, "fused") ? ": fused, in %s%s\n" : ": not fused, in %s, because %s\n",
               text(item, "precision"), text(item, "reason"));
    }
}

void print_inspection(json_t *report)
{
    json_t *item;
    printf("%s, opset %.0f, with %.0f parameters in %.4g MB\n",
           strcmp(text(report, "format"), "onnx") ? "An engine" : "An ONNX model", number(report, "opset"),
           number(report, "parameters"), number(report, "weight_bytes") * 1e-6);
    print_ports("Input  ", json_object_get(report, "inputs"));
    print_ports("Optional input ", json_object_get(report, "optional_inputs"));
    print_ports("Output ", json_object_get(report, "outputs"));
    EACH(item, json_object_get(report, "state")) {
        fputs("State  ", stdout);
        print_name(text(item, "input"), 0);
        fputs(" = ", stdout);
        print_name(text(item, "output"), 0);
        if (json_object_get(item, "axis"))
            printf(", growing along axis %.0f", number(item, "axis"));
        if (json_object_get(item, "capacity"))
            printf(" up to %.0f", number(item, "capacity"));
        fputs("\n", stdout);
    }
    json_t *operators = json_object_get(report, "operators");
    fputs("Operators:", stdout);
    for (void *at = json_object_iter(operators); at; at = json_object_iter_next(operators, at))
        printf(" %s (%lld)", json_object_iter_key(at), json_integer_value(json_object_iter_value(at)));
    fputs("\n", stdout);
    if (json_object_get(report, "check")) {
        print_shapes("Smallest:", json_object_get(json_object_get(report, "shapes"), "min"));
        print_shapes("Largest: ", json_object_get(json_object_get(report, "shapes"), "max"));
        fputs("Route: ", stdout);
        print_name(text(report, "route"), 0);
        fputs("\n", stdout);
        print_precision(report);
        print_comparison(report);
    }
    print_refusals(json_object_get(report, "tensorrt"));
    if (json_object_get(report, "kernels"))
        print_plan(report);
}

/* ---- The machine ---- */

static void print_part(const char *label, const json_t *part, const char *key)
{
    const bool is_lacking = *text(part, "problem");
    printf("%-8s%s", label, is_lacking ? "LACKING: " : "");
    print_name(text(part, is_lacking ? "problem" : key), 0);
    if (!is_lacking && *text(part, "path")) {
        fputs(", at ", stdout);
        print_name(text(part, "path"), 0);
    }
    fputs("\n", stdout);
}

static void print_gpu(const json_t *gpu, size_t index)
{
    const json_t *kernel = json_object_get(gpu, "kernel");
    printf("cuda:%-3zu%s, capability %s, %.0f GB", index, text(gpu, "name"), text(gpu, "capability"),
           number(gpu, "bytes") * 1e-9);
    if (!is_true(gpu, "is_supported")) {
        puts("; older than Turing, so kiln cannot use it");
        return;
    }
    puts(is_true(gpu, "has_fp8") ? "" : "; no FP8");
    if (*text(kernel, "problem"))
        print_part("", kernel, "problem");
    else if (is_true(kernel, "is_right"))
        puts("        A kernel was compiled and run, and its result is right");
    else
        puts("        LACKING: a kernel was compiled and run, but its result is wrong; install the driver again");
}

void print_machine(json_t *report)
{
    const json_t *gpu;
    print_part("kiln", report, "version");
    print_part("CPU", report, "cpu");
    print_part("Driver", json_object_get(report, "driver"), "version");
    EACH(gpu, json_object_get(report, "gpus"))
        print_gpu(gpu, gpu_at);
    print_part("NVRTC", json_object_get(report, "nvrtc"), "version");
    print_part("Cache", json_object_get(report, "cache"), "folder");
}
