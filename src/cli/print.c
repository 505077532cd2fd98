#include "print.h"

#include <string.h>

#include "fields.h"
#include "print_parts.h"

void print_json(json_t *report)
{
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10));
    fputs("\n", stdout);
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
